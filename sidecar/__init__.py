"""A rollout engine for RL on language models, on the trainer's GPU.

The names here, in `sidecar.lang`, `sidecar.rollouts`, `sidecar.training` and the packages of
`sidecar.integrations` are public. All else is private.
"""

from sidecar.client.broadcaster import Broadcaster
from sidecar.client.client import Client
from sidecar.client.episode import Episode
from sidecar.client.runtime import Runtime
from sidecar.engine import Engine
from sidecar.errors import (
    ConfigError,
    EngineStateError,
    RequestError,
    SidecarError,
    WeightUpdateError,
)
from sidecar.protocol.replies import Reply
from sidecar.router.router import Router
from sidecar.version import __version__

__all__ = [
    "Broadcaster",
    "Client",
    "ConfigError",
    "Engine",
    "EngineStateError",
    "Episode",
    "Reply",
    "RequestError",
    "Router",
    "Runtime",
    "SidecarError",
    "WeightUpdateError",
    "__version__",
]
