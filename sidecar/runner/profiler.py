"""A torch profile of the engine's steps. It records only the thread that starts it: the core's."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from sidecar.errors import EngineStateError, RequestError
from sidecar.protocol.control import StartProfile


class Profiler:
    """Counts steps, and writes a trace of those that `start_profile` asked for."""

    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"
        self._options: StartProfile | None = None  # set until the trace is written
        self._profile: Any = None
        self._num_steps = 0
        self._trace = ""

    def start(self, options: StartProfile) -> None:
        if self._options:
            raise EngineStateError("a profile is running already; call stop_profile()")
        if options.activities == ["GPU"] and not self._is_cuda:
            raise RequestError("activities has only GPU, and the engine is on the CPU")
        try:
            folder = Path(options.output_dir).expanduser().resolve()
            folder.mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError, RuntimeError) as problem:
            raise RequestError(f"cannot make output_dir: {problem}") from None
        self._trace = str(folder / f"sidecar-{time.time_ns()}.trace.json.gz")
        self._options, self._num_steps = options, 0

    def before_step(self) -> None:
        if options := self._options:
            if self._num_steps == options.start_step:
                self._begin(options)
            self._num_steps += 1

    def after_step(self) -> None:
        if self._options and self._num_steps == self._options.start_step + self._options.num_steps:
            self.close()

    def stop(self) -> str:
        """The trace's path, also if `num_steps` has ended the profile by now."""
        if not self._trace:
            raise EngineStateError("no profile is running; call start_profile() first")
        self.close()
        trace, self._trace = self._trace, ""
        if not Path(trace).exists():
            raise EngineStateError(f"no step ran while profiling, or {trace} cannot be written")
        return trace

    def close(self) -> None:
        """Write the trace of a running profile."""
        profile, self._profile, self._options = self._profile, None, None
        if profile:
            with suppress(OSError):  # `stop` tells of it; the running requests must not fail
                profile.stop()
                profile.export_chrome_trace(self._trace)

    def _begin(self, options: StartProfile) -> None:
        kinds = {"CPU": torch.profiler.ProfilerActivity.CPU}
        kinds |= {"GPU": torch.profiler.ProfilerActivity.CUDA} if self._is_cuda else {}
        profile = torch.profiler.profile(
            activities=[kinds[name] for name in kinds if name in (options.activities or kinds)],
            with_stack=options.with_stack,
            record_shapes=options.record_shapes,
        )
        profile.start()
        self._profile = profile
