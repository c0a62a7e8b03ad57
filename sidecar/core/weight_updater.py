"""The ways in which weights reach the engine. All end in one `WeightWriter`."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import torch

from sidecar.config import EngineConfig
from sidecar.core.core_thread import CoreThread
from sidecar.core.engine_core import EngineCore
from sidecar.core.weight_checker import WeightChecker
from sidecar.distributed import orders
from sidecar.errors import ConfigError, EngineStateError, RequestError, WeightUpdateError
from sidecar.memory.device import free_bytes, gib
from sidecar.models.hf_config import check_same_computation, read_spec
from sidecar.protocol import weights as calls
from sidecar.protocol.call import Call
from sidecar.protocol.parsing import parse_options
from sidecar.protocol.replicas import Relabel
from sidecar.runner.resolved_config import ResolvedConfig
from sidecar.weights.checkpoint.reader import Checkpoint
from sidecar.weights.named_tensors import (
    check_format,
    copied_pairs,
    drain_on_error,
    unchanged_on_error,
)
from sidecar.weights.rounding import Rounding
from sidecar.weights.store import WeightStore
from sidecar.weights.trainer.matching import ModelMatcher, matched_for_update
from sidecar.weights.trainer.module import ModuleTensors
from sidecar.weights.transfer.bucket import FLATTENED, unflatten
from sidecar.weights.transfer.update_group import PeerGroup, parse_announcement
from sidecar.weights.verify import differing
from sidecar.weights.writer import UpdateOptions, WeightWriter

_MayAbort = calls.WeightUpdate | calls.UpdateWeightsFromDisk | calls.UpdateWeightVersion


class WeightUpdater:
    """Serves the calls that write or read weights, on the caller's thread and stream."""

    def __init__(
        self, core: CoreThread, config: EngineConfig, resolved: ResolvedConfig, log: logging.Logger
    ) -> None:
        self._core, self._config, self._resolved, self._log = core, config, resolved, log
        self._matcher = ModelMatcher(resolved.spec, resolved.dtype, resolved.trainer_dtype)
        self._layout, self._names = self._matcher.layout, self._matcher.names
        self._rounding = self._matcher.rounding
        self._groups: dict[str, PeerGroup] = {}
        self._checker = WeightChecker(core)

    def call(self, call: Call[Any]) -> Any:
        match call:
            case calls.UpdateWeightsFromTensor():
                return self._from_tensors(call)
            case calls.UpdateWeightsFromModel(model, bucket_bytes, version):
                with matched_for_update(model, bucket_bytes, self._matcher.match) as module:
                    return self._from_module(module, self._matcher.terms(module, version))
            case calls.UpdateWeightsFromDistributed():
                return self._from_group(call)
            case calls.UpdateDraftWeights(named_tensors, training_steps):
                return self._update_draft_head(named_tensors, training_steps)
            case calls.BeginWeightUpdate(selector):
                if selector != "all":
                    raise RequestError(f"selector must be 'all', not {selector!r}")
                with self._core.borrow() as core:
                    core.weight_manager.begin_update()
                return "the weight update is open"
            case calls.EndWeightUpdate(is_partial):
                version = self._core.call(lambda core: core.weight_manager.end_update(is_partial))
                return f"weight version {version} is complete"
            case calls.InitWeightsUpdateGroup():
                return self._join_group(call)
            case calls.DestroyWeightsUpdateGroup(name):
                return self._leave_group(name)
            case calls.CheckModel(model):
                return self._matcher.check_fit(model)
            case calls.VerifyModel(model):
                self._matcher.match(module := ModuleTensors(model))
                return self._differing(module.read(), self._matcher.for_modules)
            case calls.VerifyWeights(named_tensors):
                return self._differing(named_tensors, self._rounding)
            case calls.GetWeightsByName(name, count):
                return self._first_rows(name, count)
            case calls.CheckWeights():
                return self._checker.call(call)
            case calls.UpdateWeightVersion(new):
                self._abort_if_asked(call)
                self._label(new)
                return {
                    "success": True,
                    "message": f"the version is {new}",
                    "new_version": str(new),
                }
            case Relabel():
                return self._label(call.version)
        raise TypeError(f"a weight updater does not serve {call.path()}")

    def _from_module(self, module: ModuleTensors, terms: UpdateOptions) -> str:
        if rounding := module.plan_one_pass(self._matcher.for_modules):
            terms = terms._replace(rounding=rounding)
        read = (lambda: [*module.read()]) if rounding else module.read
        return self._apply(partial(WeightWriter.apply_whole, read=read), terms)

    def _from_tensors(self, call: calls.UpdateWeightsFromTensor) -> str:
        given, version = call.named_tensors, call.weight_version
        check_format(call.load_format, "direct", FLATTENED)
        if call.load_format == FLATTENED:
            with unchanged_on_error():
                given = unflatten(given)
            if not given:
                if version is not None:
                    self._label(version)
                return "the bucket is empty"
        with drain_on_error(given):
            self._abort_if_asked(call)
            terms = UpdateOptions(self._rounding, call.partial, version, call.has_adapter)
            return self._apply(partial(WeightWriter.apply, named_tensors=given), terms)

    def from_disk(self, call: calls.UpdateWeightsFromDisk) -> str:
        path, load_format, version = call.model_path, call.load_format, call.weight_version
        check_format(load_format, "auto", "gguf")
        with unchanged_on_error():
            ours, impl = self._resolved.spec, self._config.model_impl
            checkpoint = Checkpoint(path, None, load_format, self._config.model_overrides, impl)
            is_embedding = ours.task.kind == "embed"
            theirs = read_spec(checkpoint.config, checkpoint.read_json, is_embedding, impl)
            check_same_computation(ours, theirs.hf_config)
            if replace(theirs.task, max_length=None) != replace(ours.task, max_length=None):
                raise ConfigError(f"the checkpoint is for {theirs.task}, not {ours.task}")
            eos_ids = checkpoint.eos_ids(ours.vocab_size) if self._resolved.generates else None
            _ = checkpoint.quantization  # which may be refused
            checkpoint.weight_files()  # downloads them before the engine is parked

        def read(weights: WeightStore) -> Iterator[tuple[str, Any]]:
            try:
                yield from checkpoint.tensors(self._rounding, weights)
            except ConfigError as problem:
                raise WeightUpdateError(str(problem)) from problem

        # A GGUF file is no trainer's master copy: its fp32 values are the model.
        rounding = self._matcher.for_modules if checkpoint.is_gguf else self._rounding
        terms = UpdateOptions(
            rounding, version=version, has_adapter=checkpoint.has_adapter, is_checkpoint=True
        )
        self._abort_if_asked(call)
        return self._apply(
            lambda writer: writer.apply_whole(partial(read, writer.store), must_cover=True),
            terms, eos_ids,
        )  # fmt: skip

    def _from_group(self, call: calls.UpdateWeightsFromDistributed) -> str:
        """Whatever is wrong with the tensors, all are received, so the sender does not hang."""
        load_format, group_name = call.load_format, call.group_name
        check_format(load_format, FLATTENED)
        with unchanged_on_error():
            if (group := self._groups.get(group_name)) is None or group.is_closed:
                raise _no_such_group(group_name)
            announced = parse_announcement(call.names, call.dtypes, call.shapes)
            num_bytes = sum(each.num_bytes for each in announced)
            if num_bytes > self._layout.most_update_bytes:
                raise WeightUpdateError(f"the shapes add up to {gib(num_bytes)}, past the model's")
            sizes = [num_bytes] if load_format else [each.num_bytes for each in announced]
            is_split = self._resolved.ranks.size > 1
            self._abort_if_asked(call)
            # A step's collectives and the sender's could wait for each other.
            with self._core.borrow() if is_split else nullcontext():
                self._resolved.ranks.tell(orders.ReceiveBroadcasts(group_name, sizes))
                tensors: Any = group.receive_each(announced)
                if load_format == FLATTENED:
                    tensors = group.receive_bucket(announced)
                elif num_bytes < free_bytes(group.device) // 2:
                    tensors = list(tensors)
                elif is_split:  # and so could a write's
                    tensors = [(name, tensor.cpu()) for name, tensor in tensors]
        return self._from_tensors(
            calls.UpdateWeightsFromTensor(tensors, call.partial, weight_version=call.weight_version)
        )

    def _update_draft_head(self, given: Any, training_steps: int | None) -> str:
        """It waits for no request, since drafts never change what is sampled."""
        with unchanged_on_error():
            pairs = copied_pairs(given)
        with self._core.borrow(waits_for_requests=False) as core:
            if not (head := core.executor.draft_head):
                raise WeightUpdateError(
                    "there is no draft head without speculative_algorithm EAGLE, EAGLE3 or NEXTN"
                )
            core.weight_manager.resident_weights()
            message = head.update(pairs)
            if training_steps is not None:
                core.head_trainer.age = training_steps
            return message

    def _join_group(self, call: calls.InitWeightsUpdateGroup) -> str:
        options = parse_options(
            msgspec.structs.asdict(call), type(call), "argument", WeightUpdateError
        )
        self._core.call(EngineCore.state)  # refuses after a shutdown
        name = options.group_name
        if name in self._groups and not self._groups[name].is_closed:
            raise WeightUpdateError(f"the group {name!r} exists; destroy it first")
        if options.rank_offset + self._resolved.ranks.size > options.world_size:
            raise WeightUpdateError("rank_offset + tp_size - 1 must be less than world_size")
        self._resolved.ranks.tell(orders.JoinUpdateGroup(options))
        self._groups[name] = PeerGroup(options, self._resolved.device)
        return f"joined the group {name!r}"

    def _leave_group(self, name: str) -> str:
        """A group that a timeout has closed may still be left."""
        if name not in self._groups:
            raise _no_such_group(name)
        self._groups.pop(name).close()
        with suppress(EngineStateError):
            self._resolved.ranks.tell(orders.LeaveUpdateGroup(name))
        return f"left the group {name!r}"

    def leave_all_groups(self) -> None:
        for name in list(self._groups):
            self._leave_group(name)

    def _abort_if_asked(self, call: _MayAbort) -> None:
        if call.abort_all_requests:
            self._core.call(lambda core: core.abort(None))

    def _label(self, version: Any) -> None:
        self._core.call(lambda core: core.weights.versions.label(str(version)))

    def _differing(
        self, named_tensors: Iterable[tuple[str, torch.Tensor]], rounding: Rounding
    ) -> list[str]:
        with self._core.borrow(waits_for_requests=False) as core:
            manager = core.weight_manager
            weights = manager.resident_weights()
            return differing(weights, named_tensors, rounding, manager.trainer_adapter.pairs)

    def _first_rows(self, given: Any, count: Any) -> list[Any] | None:
        if not (isinstance(given, str) and isinstance(count, int) and count >= 0):
            raise RequestError("name must be a string, and truncate_size an integer of at least 0")
        if (name := self._names.resolve(given)) is None:
            return None
        with self._core.borrow(waits_for_requests=False) as core:
            weights = core.weight_manager.resident_weights()
            if not weights.invalid.isdisjoint(self._names.parts_of[name]):
                raise EngineStateError(f"{name} holds no valid data; send it again")
            return weights.first_rows(name, count).tolist()

    def _apply(
        self, write: Any, terms: UpdateOptions, eos_ids: frozenset[int] | None = None
    ) -> str:
        with self._core.borrow() as core:
            with core.weight_manager.updating(terms) as update:
                write(update)
            if eos_ids is not None:
                core.add_eos_ids(eos_ids)
            message = update.describe()
        self._log.info(message)
        return message


def _no_such_group(name: str) -> WeightUpdateError:
    return WeightUpdateError(f"there is no group {name!r}; call init_weights_update_group")
