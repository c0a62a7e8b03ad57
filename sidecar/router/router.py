"""The public router."""

import operator
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from sidecar.client.channel import HttpChannel
from sidecar.client.client import Client
from sidecar.client.episode import Episode
from sidecar.errors import ConfigError, RequestError, require_extra
from sidecar.frontend.prompts import is_list
from sidecar.interface import EngineInterface


class Router(Client):
    """The engine's methods over several servers of one model. Any thread may call it.

    It shares out prompts, and sends all else to every server. `random_seed` takes the place of the
    servers' own. The other arguments are `Client`'s.
    """

    def __init__(
        self,
        urls: Sequence[str],
        *,
        api_key: str | None = None,
        timeout: float | None = 3600,
        weights_transport: str = "auto",
        random_seed: int | None = None,
    ) -> None:
        require_extra("client", "aiohttp")
        from sidecar.client.connection import Connection
        from sidecar.router.switchboard import Switchboard

        if not (is_list(urls) and len(urls)):
            raise ConfigError(f"urls must be a non-empty list of URLs, not {urls!r:.80}")
        try:
            seed = secrets.randbits(63) if random_seed is None else operator.index(random_seed)
        except TypeError:
            raise ConfigError(f"random_seed must be an integer, not {random_seed!r:.40}") from None
        self._connections = [Connection(url, api_key, timeout) for url in urls]
        switchboard = Switchboard(self._connections, seed)
        channel = HttpChannel(switchboard, weights_transport, is_router=True)
        try:
            channel.loop.run(switchboard.fleet.connect())
        except BaseException:
            channel.close()
            raise
        EngineInterface.__init__(self, channel)

    def open_episode(
        self, sampling_params: Mapping[str, Any] | None = None, lora_path: str | None = None
    ) -> Episode:
        """Refused: an episode lives on one server."""
        raise RequestError("an episode lives on one server; open it on a Client of one of urls")

    @property
    def urls(self) -> list[str]:
        return [each.url for each in self._connections]

    @property
    def url(self) -> str:
        raise AttributeError("a router has no url of its own; urls lists those of its replicas")
