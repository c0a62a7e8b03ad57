"""What every benchmark needs around its engine: warm-up, sending, checking and profiling."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sidecar.bench.audit import logprob_gap, require
from sidecar.bench.model import ModelSource
from sidecar.bench.roofline import PRECISIONS, Roofline
from sidecar.bench.workloads import Request
from sidecar.errors import ConfigError

Figures = dict[str, Any]  # one line of results

_WARM_UP_TOKENS = 16
_PROFILED_STEPS = 256


@dataclass
class Harness:
    """An engine under test, with the trainer and the roofline that it is compared with."""

    name: str  # the value of --engine
    engine: Any
    source: ModelSource
    trainer: Any = None  # a server keeps its own weights, so it has none
    roofline: Roofline | None = None
    gib_before_start: float | None = None

    def generate(self, requests: Sequence[Request]) -> list[Any]:
        names = [each.adapter for each in requests]
        return self.engine.generate(
            input_ids=[each.prompt for each in requests],
            sampling_params=[each.params for each in requests],
            return_logprob=True,
            verbatim=True,  # random ids may look like padding
            **({"lora_path": names} if any(names) else {}),
        )

    def gap(self, requests: Sequence[Request], replies: Sequence[Any]) -> float | None:
        if self.trainer is None:
            return None
        info = self.engine.get_server_info()
        is_quantized = any(info.get(key) not in (None, "", "auto") for key in PRECISIONS)
        return logprob_gap(self.trainer, requests, replies, is_quantized)

    def send_each(
        self, send: Callable[[int], Coroutine], arrivals: np.ndarray, cap: int | None = None
    ) -> list[Any]:
        """Call `send(index)` at each arrival time, with at most `cap` calls open."""

        async def send_all() -> list[Any]:
            loop, permits = asyncio.get_running_loop(), asyncio.Semaphore(cap or len(arrivals))
            started = loop.time()

            async def arrive(index: int) -> Any:
                await asyncio.sleep(started + float(arrivals[index]) - loop.time())
                async with permits:
                    return await send(index)

            return await asyncio.gather(*map(arrive, range(len(arrivals))))

        loop = getattr(self.engine, "loop", None)  # SGLang's replies come on its own loop only
        return loop.run_until_complete(send_all()) if loop else asyncio.run(send_all())

    def warm_up(self, requests: Sequence[Request]) -> None:
        """Compile what these requests need, and leave nothing of them in the cache."""
        longest = max(len(prompt) + params["max_new_tokens"] for prompt, params, _ in requests)
        info = self.engine.get_server_info()
        for key in ("context_length", "max_total_num_tokens"):
            if longest > (info.get(key) or longest):
                raise ConfigError(f"a request needs {longest} tokens, and {key} is {info[key]}")
        self.generate(
            [
                each.updated(max_new_tokens=min(each.params["max_new_tokens"], _WARM_UP_TOKENS))
                for each in requests
            ]
        )
        self.flush()

    def flush(self) -> None:
        result = self.engine.flush_cache()
        require(getattr(result, "success", True), "the engine is busy, and kept its cache")

    def update_weights(self) -> None:
        needs_begin_and_end = self.name == "sglang" and hasattr(self.engine, "begin_weight_update")
        if needs_begin_and_end:
            self.engine.begin_weight_update()
        tensors = [(name, each.data) for name, each in self.trainer.named_parameters()]
        result = self.engine.update_weights_from_tensor(tensors)
        require(result[0], f"the weight update failed: {result[1]}")
        if needs_begin_and_end:
            self.engine.end_weight_update()

    def trace(self, folder: str | None, action: Callable[[], Any]) -> Figures:
        """Profile one more run of `action`. The profiler would slow the timed one."""
        if folder is None:
            return {}
        self.flush()
        limit = {"num_steps": _PROFILED_STEPS} if self.name == "sidecar" else {}
        self.engine.start_profile(output_dir=folder, **limit)
        try:
            action()
        finally:
            path = self.engine.stop_profile()
        return {"trace": path if isinstance(path, str) else folder}

    def held_gib(self) -> float | None:
        return None if self.gib_before_start is None else used_gib() - self.gib_before_start


def used_gib() -> float:
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 2**30


def with_floor(seconds: float, floor: float | None, prefix: str = "") -> Figures:
    ratio = seconds / floor if floor else None
    return {f"{prefix}s": seconds, f"{prefix}floor_s": floor, f"{prefix}x_floor": ratio}
