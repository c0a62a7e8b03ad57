"""Follows one request of an episode: which ids its prompt carries on, and what it samples."""

from array import array
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from sidecar.protocol.replies import output_logprobs
from sidecar.server.episodes.history import history_keys, key_after, text_after
from sidecar.server.episodes.trajectories import Placed, Sample, Trajectories
from sidecar.server.openai.chat_body import ChatBody
from sidecar.server.openai.chat_plan import ChatPlan
from sidecar.server.openai.choices import Shaped
from sidecar.server.openai.messages import CalledFunction, EarlierCall, Message
from sidecar.server.openai.translation import aborted
from sidecar.server.service import Service


class TurnRecorder:
    """A sample is recorded as its end is sent, and never if its client left."""

    def __init__(
        self,
        service: Service,
        trajectories: Trajectories,
        body: ChatBody,
        add: Callable[[list[tuple[Sample, array]], array, Placed | None], None],
    ) -> None:
        self._service, self._trajectories, self._body, self._add = service, trajectories, body, add
        self._parent: Placed | None = None
        self._key = b""  # of the messages before the answer
        self._is_guided = bool(body.logit_bias or body.min_tokens)
        self._so_far: dict[int, _Draft] = defaultdict(_Draft)

    def carried_ids(self, plan: ChatPlan) -> array | None:
        self._is_guided |= plan.is_guided
        trajectories, messages = self._trajectories, self._body.messages
        whole = messages[:-1] if self._body.continue_final_message else messages
        keys = [*history_keys(plan.prompt, whole)]
        self._key = keys[-1]
        for index in reversed(range(len(whole))):
            if parent := trajectories.find(keys[index + 1]):
                return self._carry(plan, index, parent)
        return None

    def watch(self, shaped: list[Shaped]) -> None:
        drawn = []
        for reply, choice in shaped:
            if choice["finish_reason"] == "abort":  # the agent would take it for a whole answer
                raise aborted()
            self._so_far[choice["index"]].add(reply, choice.get("message") or choice["delta"])
            if choice["finish_reason"]:
                draft = self._so_far.pop(choice["index"])
                drawn.append((self._sample(draft, reply["meta_info"], choice), draft.ids))
        if drawn:  # with the ids that the engine read, which may have cut the prompt
            self._add(drawn, array("i", shaped[0][0]["prompt_ids"]), self._parent)

    def _carry(self, plan: ChatPlan, index: int, parent: Placed) -> array | None:
        stop = parent.sample.stop
        text = None if stop is None else text_after(plan.prompt, self._body.messages, index, stop)
        if text is None:
            return None
        self._parent, past = parent, self._trajectories.ids_through(parent)
        reader = self._service.frontend.reader
        return reader.continuations("prompt", [text], [(past, "")], is_batch=False)[0]

    def _sample(self, draft: "_Draft", info: Any, choice: dict[str, Any]) -> Sample:
        begun = self._body.messages[-1].text if self._body.continue_final_message else ""
        content, reasoning = begun + "".join(draft.content), "".join(draft.reasoning)
        answer = Message("assistant", content, reasoning_content=reasoning, tool_calls=draft.calls)
        return Sample(
            info["id"], key_after(self._key, answer), draft.logprobs, info["weight_versions"],
            info["sampled_with"], info.get("forced_positions", []), choice["finish_reason"],
            self._is_guided, self._stop(answer, choice),
        )  # fmt: skip

    def _stop(self, answer: Message, choice: dict[str, Any]) -> str | None:
        """A stop string, an open thought or an open list of calls is not what a template writes."""
        tokenizer, matched = self._service.files.tokenizer, choice["matched_stop"]
        if choice["finish_reason"] == "length":
            return "" if answer.text and not answer.tool_calls else None
        if tokenizer and isinstance(matched, int) and not tokenizer.is_text(matched):
            return tokenizer.decode([matched], skip_special=False, space_special=False) or None
        return None


class _Draft:
    """What has come of one sample."""

    def __init__(self) -> None:
        self.ids, self.logprobs = array("i"), array("f")
        self.content: list[str] = []
        self.reasoning: list[str] = []
        self.calls: list[EarlierCall] = []

    def add(self, reply: Any, message: dict[str, Any]) -> None:
        self.ids.extend(reply["output_ids"])
        self.logprobs.extend(output_logprobs(reply))
        self.content.append(message.get("content") or "")
        self.reasoning.append(message.get("reasoning_content", ""))
        for call in message.get("tool_calls", ()):
            self.calls.append(EarlierCall(CalledFunction(**call["function"])))
