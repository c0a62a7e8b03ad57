"""The public client of a server."""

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
    """

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        timeout: float | None = 3600,
        weights_transport: str = "auto",
    ) -> None:
        require_extra("client", "aiohttp")
        from sidecar.client.connection import Connection

        self._connection = Connection(url, api_key, timeout)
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
