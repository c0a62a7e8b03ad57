"""A server's open episodes, and the limits on all of them together."""

import secrets
import time
from collections import OrderedDict

from starlette.exceptions import HTTPException

from sidecar.errors import RequestError
from sidecar.protocol.control import GetState
from sidecar.protocol.episodes import OpenEpisode
from sidecar.server.episodes.episode import Episode
from sidecar.server.openai.chat import Chats
from sidecar.server.service import Service

MAX_EPISODES = 2**16
MAX_TOKENS = 2**29
IDLE_S = 24 * 3600


class _Refusal(HTTPException):
    """A 404 or a 429 that is about the episode."""

    field = "episode_id"


class Episodes:
    """Holds each episode until it is closed. None is dropped to make room, unless long unused."""

    def __init__(self, service: Service, chats: Chats) -> None:
        self._service, self._chats = service, chats
        self._open: OrderedDict[str, Episode] = OrderedDict()  # the longest unused first
        self._num_tokens = 0

    async def open(self, call: OpenEpisode) -> str:
        episode, adapter = Episode(self._service, self._chats, call, self._reserve), call.lora_path
        if (
            adapter is not None
            and adapter not in (await self._service.call(GetState()))["lora_adapters"]
        ):
            raise RequestError(f"lora_path {adapter!r:.80} is no loaded adapter", "lora_path")
        self._close_unused()
        if len(self._open) >= MAX_EPISODES:
            raise _Refusal(429, f"{MAX_EPISODES} episodes are open; close some")
        self._open[episode_id := secrets.token_hex(16)] = episode
        return episode_id

    def get(self, episode_id: str) -> Episode:
        if episode_id not in self._open:
            raise _Refusal(404, f"the episode_id {episode_id!r:.80} is of no open episode")
        self._open.move_to_end(episode_id)
        self._open[episode_id].last_used = time.monotonic()
        return self._open[episode_id]

    def close(self, episode_id: str) -> None:
        if episode := self._open.pop(episode_id, None):
            episode.is_closed = True
            self._num_tokens -= episode.trajectories.num_tokens

    def _reserve(self, num_tokens: int) -> None:
        if self._num_tokens + num_tokens > MAX_TOKENS:
            raise _Refusal(429, f"the open episodes hold up to {MAX_TOKENS} tokens; close some")
        self._num_tokens += num_tokens

    def _close_unused(self) -> None:
        while self._open:
            episode_id, episode = next(iter(self._open.items()))
            if time.monotonic() - episode.last_used < IDLE_S:
                return
            self.close(episode_id)
