"""The public router."""

import operator
import secrets
from collections.abc import Sequence
from typing import Any

from sidecar.client.client import Client
from sidecar.errors import ConfigError, require_extra
from sidecar.frontend.pause_tracker import PauseTracker
from sidecar.frontend.prompts import is_list


class Router(Client):
    """`Engine`'s methods over several servers of one model. Any thread may call it.

    It shares out prompts, and sends all else to every server. `random_seed` takes the place of the
    servers' own. The other arguments are `Client`'s.
    """

    _http: Any  # a Switchboard

    def __init__(
        self,
        urls: Sequence[str],
        *,
        api_key: str | None = None,
        timeout: float | None = 3600,
        weights_transport: str = "auto",
        random_seed: int | None = None,
    ) -> None:
        require_extra("client", "aiohttp", "httpx")
        from sidecar.client.connection import Connection
        from sidecar.router.switchboard import Switchboard
        from sidecar.router.weights import FanOutSender

        if not (is_list(urls) and len(urls)):
            raise ConfigError(f"urls must be a non-empty list of URLs, not {urls!r:.80}")
        try:
            seed = secrets.randbits(63) if random_seed is None else operator.index(random_seed)
        except TypeError:
            raise ConfigError(f"random_seed must be an integer, not {random_seed!r:.40}") from None
        self._http = Switchboard([Connection(url, api_key, timeout) for url in urls], seed)
        self._weights = FanOutSender(self._http, weights_transport)
        self._tokenizer, self._holds = None, PauseTracker()

    @property
    def urls(self) -> list[str]:
        return list(self._http.urls)

    @property
    def url(self) -> str:
        raise AttributeError("a router has no url of its own; urls lists those of its replicas")

    def shutdown(self) -> None:
        """Fail unfinished calls, and refuse later ones. The servers go on."""
        self._http.close()
