"""The public client of a server."""

import os
from collections.abc import Mapping
from typing import Any

from sidecar.client.channel import HttpChannel
from sidecar.client.episode import Episode
from sidecar.errors import require_extra
from sidecar.interface import EngineInterface
from sidecar.protocol.episodes import OpenEpisode


class Client(EngineInterface):
    """The engine's methods, errors and warnings, for the server at `url`. Any thread may call it.

    A call that hears nothing for `timeout` seconds raises `EngineStateError`, and its requests end.
    Behind a proxy, `auth_token` is the proxy's bearer token, and `verify` is a PEM file of the
    authorities to trust in place of the system's.
    """

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        timeout: float | None = 3600,
        weights_transport: str = "auto",
        auth_token: str | None = None,
        verify: str | os.PathLike[str] | None = None,
    ) -> None:
        require_extra("client", "aiohttp")
        from sidecar.client.connection import Connection

        self._connection = Connection(url, api_key, timeout, auth_token, verify)
        super().__init__(HttpChannel(self._connection, weights_transport, is_router=False))

    @property
    def url(self) -> str:
        return self._connection.url

    def open_episode(
        self, sampling_params: Mapping[str, Any] | None = None, lora_path: str | None = None
    ) -> Episode:
        """Base URLs for one run of an agent, under which the server records what it samples.

        Each request is sampled by `sampling_params` and `lora_path`, whatever the agent asks for.
        """
        params: Any = sampling_params
        return Episode(self._channel, self.url, self._channel.call(OpenEpisode(params, lora_path)))
