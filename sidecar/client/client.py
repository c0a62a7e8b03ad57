"""The public client of a server."""

from sidecar.client.channel import HttpChannel
from sidecar.errors import require_extra
from sidecar.interface import EngineInterface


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
