"""Starts a backend, which with `tp_size` is rank 0 and leads the others."""

from dataclasses import replace

from sidecar.config import EngineConfig
from sidecar.core.adapter_loader import max_lora_rank
from sidecar.core.backend import Backend
from sidecar.core.request_factory import RequestFactory
from sidecar.distributed.group import Group
from sidecar.distributed.links import Links
from sidecar.distributed.orders import ORDERS
from sidecar.errors import ConfigError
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
        return Backend(config, files, resolved, requests)
    links = links or start_ranks(config)
    links.send(ORDERS, [config, files.spec_sources, lora_rank])  # so that the others can load
    resolved = replace(resolved, ranks=Group(links, resolved.device))
    backend = Backend(config, files, resolved, requests)
    links.when_failed(lambda: backend.fail_waiting_calls(links.error()))
    return backend
