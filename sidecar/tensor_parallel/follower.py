"""A rank other than the first. It has a replica and no scheduler, and does as it is told."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec
import torch

from sidecar.config import EngineConfig
from sidecar.distributed.group import ORDERS, PEER_ORDERS, Group
from sidecar.distributed.links import Links
from sidecar.errors import EngineStateError, WeightUpdateError
from sidecar.models.family import read_spec
from sidecar.runner.executor import Executor
from sidecar.runner.relay import unpack_batch
from sidecar.runner.resolve import resolve
from sidecar.runner.runner import Runner
from sidecar.weights.lora.bank import LoraLimits
from sidecar.weights.sharded_store import ShardedStore
from sidecar.weights.store import WeightStore
from sidecar.weights.transfer.update_group import GroupOptions, PeerGroup


class Follower:
    """Make it on the thread that will `serve`. Rank 0's arguments count, but for the device."""

    def __init__(self, links: Links, device: str) -> None:
        self._links = links
        with links.in_step(is_timed=False):
            arguments, self.spec_sources, max_lora_rank = links.receive(ORDERS, is_due=False)
            arguments |= {"device": device, "base_gpu_id": None}
            config, sources = msgspec.convert(arguments, EngineConfig), self.spec_sources
            spec = read_spec(
                sources["config.json"], lambda name, *_: sources.get(name), config.is_embedding
            )
            resolved = resolve(config, spec, max_lora_rank, links.rank)
            self.resolved = replace(resolved, ranks=Group(links, resolved.device))
            links.handlers[PEER_ORDERS] = _Listener(links.rank, resolved.device).take
            self._is_dummy = config.load_format == "dummy"
            self._executor = Executor(config, self.resolved, self._load)

    def serve(self) -> None:
        """Until the engine is shut down or fails. `links.failure` then says which."""
        try:
            with suppress(Exception), self._links.in_step(is_timed=False):
                while True:
                    self._obey()
        finally:
            self._executor.close()

    def _load(self, store: WeightStore) -> None:
        assert isinstance(store, ShardedStore)
        self.weights = store
        if self._is_dummy:
            store.fill_randomly()
        while self._obey() != "loaded":
            pass

    def _obey(self) -> str:
        order, *arguments = self._links.receive(ORDERS, is_due=False)
        getattr(self, order)(*arguments)
        return order

    def loaded(self) -> None:
        pass

    def step(self, *packed: Any) -> None:
        with self._links.in_step():
            self._executor.follow(unpack_batch(*packed))

    def head(self, num_rows: int) -> None:
        assert isinstance(self._executor.runner, Runner)
        with self._links.in_step():
            self._executor.runner.follow_head(num_rows)

    def write(self, name: str) -> None:
        self.weights.write(name, self.weights.blank(name))

    def finish_writes(self) -> None:
        self.weights.wait_for_followers()

    def holds(self, name: str) -> None:
        self.weights.holds(name, self.weights.blank(name))

    def first_rows(self, name: str, count: int) -> None:
        self.weights.first_rows(name, count)

    def refresh(self) -> None:
        self._executor.refresh()

    def release(self, tags: list[str]) -> None:
        self._executor.release({*tags})

    def resume(self, tags: list[str]) -> None:
        with suppress(EngineStateError):  # all ranks have gone back, and rank 0 says why
            self._executor.resume({*tags})

    def make_bank(self, *limits: Any) -> None:
        with suppress(EngineStateError):  # rank 0 says why
            self._executor.make_bank(LoraLimits(*limits))

    def put_adapter(self, name: str, source: str, packed: Any) -> None:
        assert self._executor.adapters
        self._executor.adapters.put(name, source, self._executor.adapters.unpack(packed))

    def drop_adapter(self, name: str) -> None:
        assert self._executor.adapters
        self._executor.adapters.drop(name)


class _Listener:
    """A trainer's update group counts every rank, so each must take its broadcasts.

    It drops them: rank 0 checks each tensor, and passes it on. Rank 0 also meets their faults.
    """

    def __init__(self, rank: int, device: torch.device) -> None:
        self._rank, self._device = rank, device
        self._groups: dict[str, PeerGroup] = {}
        self._thread = ThreadPoolExecutor(1, "sidecar-peers")

    def take(self, message: list[Any]) -> None:
        self._thread.submit(getattr(self, message[0]), *message[1:])

    def join(self, fields: dict[str, Any]) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        options = GroupOptions(**fields | {"rank_offset": fields["rank_offset"] + self._rank})
        self._groups[options.group_name] = PeerGroup(options, self._device)

    def receive(self, name: str, sizes: list[int]) -> None:
        with suppress(WeightUpdateError):
            for num_bytes in sizes:
                self._groups[name].receive(num_bytes)

    def leave(self, name: str) -> None:
        self._groups.pop(name).close()
