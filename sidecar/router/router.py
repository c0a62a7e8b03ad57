"""The public router."""

import operator
import secrets
from collections.abc import AsyncIterator, Sequence
from typing import Any

from sidecar.client.channel import HttpChannel
from sidecar.client.client import Client
from sidecar.client.images import with_images_as_text
from sidecar.errors import ConfigError, require_extra
from sidecar.frontend.prompts import is_list
from sidecar.interface import EngineInterface
from sidecar.protocol.call import Call, Result
from sidecar.protocol.generate import Generate
from sidecar.protocol.replies import Reply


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
        EngineInterface.__init__(self, _RouterChannel(switchboard, weights_transport))

    @property
    def urls(self) -> list[str]:
        return [each.url for each in self._connections]

    @property
    def url(self) -> str:
        raise AttributeError("a router has no url of its own; urls lists those of its replicas")


class _RouterChannel(HttpChannel):
    """A router's state lives on one loop, so calls from other loops cross to that one too."""

    def __init__(self, switchboard: Any, weights_transport: str) -> None:
        super().__init__(switchboard, weights_transport, survives_forks=False)
        try:
            self._loop.run(switchboard.fleet.connect())
        except BaseException:
            self.close()
            raise

    async def async_call(self, call: Call[Result]) -> Result:
        return await self._loop.async_run(self._transport.call(with_images_as_text(call)))

    async def async_stream(self, call: Generate) -> AsyncIterator[Reply]:
        events = self._loop.async_iterate(self._transport.events(with_images_as_text(call)))
        await anext(events)
        return events

    def close(self) -> None:
        """Unfinished calls fail."""
        super().close()
        self._loop.close()
