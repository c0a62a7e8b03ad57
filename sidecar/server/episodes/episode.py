"""One episode: it decides how its agent's requests are sampled, and records what they get."""

import asyncio
import time
from array import array
from collections import Counter
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from sidecar.errors import RequestError
from sidecar.protocol.episodes import EpisodeRecord, OpenEpisode
from sidecar.protocol.parsing import check_names
from sidecar.protocol.sampling_params import parse_sampling_params
from sidecar.server.episodes.recorder import TurnRecorder
from sidecar.server.episodes.trajectories import Placed, Sample, Trajectories
from sidecar.server.openai.chat import Chats
from sidecar.server.openai.chat_body import ChatBody
from sidecar.server.openai.fields import refusal
from sidecar.server.openai.messages import ImagePart
from sidecar.server.responses import EventStream
from sidecar.server.service import Service
from sidecar.text.seeds import seed_of_copy

MAX_TURNS = 2**14
MAX_TOKENS = 2**24
# The sampling parameters that an episode decides, and a chat's field for each.
_DECIDED = {"sampling_seed": "seed"} | {
    name: name
    for name in (
        "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "frequency_penalty",
        "presence_penalty",
    )
}  # fmt: skip
_CAPS = ("max_new_tokens", "thinking_budget")


class Episode:
    """`reserve` takes room on the server for more tokens, or raises."""

    def __init__(
        self, service: Service, chats: Chats, call: OpenEpisode, reserve: Callable[[int], None]
    ) -> None:
        self._service, self._chats, self._reserve = service, chats, reserve
        given = call.sampling_params or {}
        check_names(given, (*_DECIDED, *_CAPS), "sampling parameter of an episode", RequestError)
        self._params = parse_sampling_params(
            {"max_new_tokens": None} | given, service.frontend.reader.vocab_size, frozenset()
        )
        self._fields = {field: getattr(self._params, name) for name, field in _DECIDED.items()}
        self._fields["lora_path"] = call.lora_path
        self.model_name = call.lora_path or service.model_name
        self._overridden: set[str] = set()
        self._num_copies = Counter[int]()  # of each conversation, by its hash, if there is a seed
        self.trajectories = Trajectories()
        self.num_unfinished = 0
        self.last_used = time.monotonic()
        self.is_closed = False

    async def chat(self, body: ChatBody) -> dict[str, Any] | EventStream:
        if any(isinstance(part, ImagePart) for each in body.messages for part in each.parts):
            raise refusal("messages", "they have an image, and an episode records only text")
        self._check_room(body.n, 1)
        self._check_adapter(body)
        recorder = TurnRecorder(self._service, self.trajectories, body, self._add)
        self.num_unfinished += body.n
        try:
            return await self._chats.answer(self._decided(body), recorder)
        except RequestError:
            self.num_unfinished -= body.n
            raise

    async def record(self) -> EpisodeRecord:
        num_unfinished, overridden = self.num_unfinished, sorted(self._overridden)
        placed = self.trajectories.placed[:]
        trajectories, turns = await asyncio.to_thread(self.trajectories.as_lists, placed)
        return EpisodeRecord(
            trajectories=trajectories, turns=turns, num_unfinished=num_unfinished,
            overridden=overridden,
        )  # fmt: skip

    def _add(self, drawn: list[tuple[Sample, array]], prompt: array, parent: Placed | None) -> None:
        """Record samples of one prompt with their ids: all of them, or none."""
        if self.is_closed:
            return
        kept = [(sample, output) for sample, output in drawn if output]
        if kept:
            num_tokens = sum(len(prompt) + len(output) for _, output in kept)
            num_tokens -= self.trajectories.num_shared(parent, prompt)
            self._check_room(len(kept), num_tokens)
            self._reserve(num_tokens)
        for sample, output in kept:
            self.trajectories.add(sample, prompt, output, parent)
        self.num_unfinished -= len(drawn)

    def _check_room(self, num_turns: int, num_tokens: int) -> None:
        if num_turns < 1:
            raise refusal("n", "it must be at least 1")
        if len(self.trajectories.placed) + num_turns > MAX_TURNS:
            raise RequestError(f"an episode holds at most {MAX_TURNS} turns", "episode_id")
        if self.trajectories.num_tokens + num_tokens > MAX_TOKENS:
            raise RequestError(f"an episode holds at most {MAX_TOKENS} tokens", "episode_id")

    def _check_adapter(self, body: ChatBody) -> None:
        """A trainer who forgot `lora_path` would train the adapter on the base model's samples."""
        names_one = body.lora_path or self._service.models.is_adapter(body.model)
        if names_one and self._fields["lora_path"] is None:
            problem = "it names an adapter, and the episode was opened without a lora_path"
            raise refusal("lora_path" if body.lora_path else "model", problem)

    def _seed(self, body: ChatBody) -> int | None:
        """With one seed for all, an agent that retries or votes would get one answer each time."""
        if (seed := self._params.sampling_seed) is None:
            return None
        self._num_copies[key := hash(msgspec.json.encode(body.messages))] += 1
        return seed_of_copy(seed, self._num_copies[key] - 1)

    def _decided(self, body: ChatBody) -> ChatBody:
        """The trainer must know what each token was drawn from, so the agent has no say in it."""
        self._overridden |= {
            field
            for field, value in self._fields.items()
            if getattr(body, field) not in (None, value)
        }
        fields = self._fields | {"seed": self._seed(body)}
        return replace(
            body, **fields, model=None, max_completion_tokens=None,
            max_tokens=_least(body.max_new_tokens, self._params.max_new_tokens),
            thinking_budget=_least(body.thinking_budget, self._params.thinking_budget),
        )  # fmt: skip


def _least(*limits: int | None) -> int | None:
    return min((each for each in limits if each is not None), default=None)
