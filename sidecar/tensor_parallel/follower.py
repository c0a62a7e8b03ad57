"""A rank other than rank 0: it has a shard of the model, no scheduler, and follows orders."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import msgspec
import torch

from sidecar.config import EngineConfig
from sidecar.distributed import orders
from sidecar.distributed.group import Group
from sidecar.distributed.links import Links
from sidecar.errors import EngineStateError, WeightUpdateError
from sidecar.models.hf_config import read_spec
from sidecar.runner.executor import Executor
from sidecar.runner.resolve import resolve
from sidecar.runner.runner import Runner
from sidecar.scheduler.batch import Batch
from sidecar.weights.lora.bank import LoraLimits
from sidecar.weights.sharded_store import ShardedStore
from sidecar.weights.store import WeightStore
from sidecar.weights.transfer.update_group import PeerGroup


class Follower:
    """Builds an executor from rank 0's arguments. Make it on the thread that will `serve`."""

    def __init__(self, links: Links, device: str) -> None:
        self._links = links
        self._update_groups: dict[str, PeerGroup] = {}
        self._peer_thread = ThreadPoolExecutor(1, "sidecar-peers")
        with links.in_step(is_timed=False):
            arguments, self.spec_sources, max_lora_rank = links.receive(orders.ORDERS, is_due=False)
            arguments |= {"device": device, "base_gpu_id": None}
            config, sources = msgspec.convert(arguments, EngineConfig), self.spec_sources
            spec = read_spec(
                sources["config.json"], lambda name, *_: sources.get(name), config.is_embedding
            )
            resolved = resolve(config, spec, max_lora_rank, links.rank)
            self.resolved = replace(resolved, ranks=Group(links, resolved.device))
            self._is_dummy = config.load_format == "dummy"
            self._executor = Executor(config, self.resolved, self._load)

    def serve(self) -> None:
        """Follow orders until the engine is shut down or fails. `links.failure` says which."""
        try:
            with suppress(Exception), self._links.in_step(is_timed=False):
                while True:
                    self._obey(self._next_order())
        finally:
            self._executor.close()

    def _load(self, store: WeightStore) -> None:
        assert isinstance(store, ShardedStore)
        self.weights = store
        if self._is_dummy:
            store.fill_randomly()
        while not isinstance(order := self._next_order(), orders.FinishLoading):
            self._obey(order)

    def _next_order(self) -> orders.Order:
        return orders.decode(self._links.receive(orders.ORDERS, is_due=False))

    def _obey(self, order: orders.Order) -> None:
        match order:
            case orders.Step(packed_batch):
                with self._links.in_step():
                    self._executor.runner.follow(Batch.unpack(*packed_batch))
            case orders.ComputeLogits(num_rows):
                assert isinstance(self._executor.runner, Runner)
                with self._links.in_step():
                    self._executor.runner.follow_head(num_rows)
            case orders.WriteWeight(name, is_quantized):
                blank = self.weights.blank_quantized if is_quantized else self.weights.blank
                self.weights.write(name, blank(name))
            case orders.CompareWeight(name):
                self.weights.holds(name, self.weights.blank(name))
            case orders.ReadWeight(name, num_rows):
                self.weights.first_rows(name, num_rows)
            case orders.GatherTable(name):
                self.weights.gather_table(name, None)
            case orders.FinishWrites():
                self.weights.wait_for_followers()
            case orders.Refresh():
                self._executor.refresh()
            case orders.Release(tags):
                self._executor.release(tags)
            case orders.Resume(tags):
                with suppress(EngineStateError):  # all ranks have gone back, and rank 0 says why
                    self._executor.resume(tags)
            case orders.MakeBank(limits):
                with suppress(EngineStateError):  # rank 0 says why
                    self._executor.make_bank(LoraLimits(*limits))
            case orders.PutAdapter(name, source, factors):
                assert self._executor.adapters
                self._executor.adapters.put(name, source, self._executor.adapters.unpack(factors))
            case orders.DropAdapter(name):
                assert self._executor.adapters
                self._executor.adapters.drop(name)
            case orders.JoinUpdateGroup() | orders.ReceiveBroadcasts() | orders.LeaveUpdateGroup():
                self._peer_thread.submit(self._obey_beside_steps, order)
            case _:
                raise NotImplementedError(order)

    def _obey_beside_steps(self, order: orders.Order) -> None:
        """Take part in a trainer's update group, which counts every rank, and may have to wait.

        It drops what it receives: rank 0 checks each tensor and passes it on, or reports a fault.
        """
        groups, device = self._update_groups, self.resolved.device
        match order:
            case orders.JoinUpdateGroup(options):
                if device.type == "cuda":
                    torch.cuda.set_device(device)
                rank = options.rank_offset + self._links.rank
                options = msgspec.structs.replace(options, rank_offset=rank)
                groups[options.group_name] = PeerGroup(options, device)
            case orders.ReceiveBroadcasts(name, sizes):
                with suppress(WeightUpdateError):
                    for num_bytes in sizes:
                        groups[name].receive(num_bytes)
            case orders.LeaveUpdateGroup(name):
                groups.pop(name).close()
