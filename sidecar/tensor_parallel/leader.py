"""Starts a backend, which with `tp_size` is rank 0 and leads the others."""

from dataclasses import replace

from sidecar.config import EngineConfig
from sidecar.core.adapter_loader import max_lora_rank
from sidecar.core.backend import Backend
from sidecar.core.request_factory import RequestFactory
from sidecar.distributed.group import Group
from sidecar.distributed.links import Links
from sidecar.distributed.orders import ORDERS
from sidecar.errors import ConfigError, NotPageable
from sidecar.models.hf_config import may_run_unpaged
from sidecar.models.transformers_spec import TransformersSpec
from sidecar.models.unpaged import unpaged_spec
from sidecar.runner.resolve import resolve
from sidecar.tensor_parallel.processes import start_ranks
from sidecar.weights.checkpoint.model_files import ModelFiles


def start_backend(config: EngineConfig, files: ModelFiles, links: Links | None = None) -> Backend:
    """With `links`, the other ranks are there already."""
    requests = RequestFactory(config, files)  # first, as it may refuse the arguments
    if config.gather_prompts and not links:
        raise ConfigError("gather_prompts needs a process_group")
    is_split, lora_rank = links or config.tp_size > 1, max_lora_rank(config)
    resolved = resolve(config, files.spec, lora_rank, 0 if is_split else None)
    if not is_split:
        try:
            return Backend(config, files, resolved, requests)
        except NotPageable as problem:  # the trial pass needs the weights, so it comes this late
            spec = files.spec
            if not (
                isinstance(spec, TransformersSpec) and may_run_unpaged(spec.task, config.model_impl)
            ):
                raise
            files.spec = unpaged_spec(spec.hf_config, spec.task, spec.layout, problem.reason)
        return start_backend(config, files)
    links = links or start_ranks(config)
    links.send(ORDERS, [config, files.spec_sources, lora_rank])  # so that the others can load
    resolved = replace(resolved, ranks=Group(links, resolved.device))
    backend = Backend(config, files, resolved, requests)
    links.when_failed(lambda: backend.fail_waiting_calls(links.error()))
    return backend
