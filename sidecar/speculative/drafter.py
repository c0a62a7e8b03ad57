"""What makes drafts."""

import numpy as np

from sidecar.kernels.chains import Spans
from sidecar.runner.graphs import Graphs
from sidecar.scheduler.batch import Batch


class Drafter:
    """Writes guesses into the requests' chains, without waiting for the device."""

    graphs: Graphs | None = None
    cost: float  # about what a token of a draft takes to make, in plain decode steps

    def reset(self) -> None:
        """Call this when the KV cache's memory has come back, holding garbage."""
        raise NotImplementedError

    def warm_up(self, spans: Spans) -> None:
        """Compile and capture what steps will need. `spans` has the spare request slot."""
        raise NotImplementedError

    def catch_up(self, batch: Batch) -> None:
        """Read what came by other steps than drafting ones. None may be in flight."""
        raise NotImplementedError

    def draft(self, batch: Batch, sizes: np.ndarray, slack: np.ndarray, spans: Spans) -> None:
        """Guess `sizes` tokens for the requests, which may be `slack` longer than `batch` says."""
        raise NotImplementedError
