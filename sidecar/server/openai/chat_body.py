"""A chat request. The other APIs for conversations are translated into one."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec

from sidecar.protocol.call import like
from sidecar.server.openai.fields import Count, SamplingBody, refusal
from sidecar.server.openai.messages import Message
from sidecar.server.openai.tools import Tool, ToolChoice

Effort = Literal["none", "default", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]  # a hint, which the Agents SDK sends by default


class ChatBody(SamplingBody, kw_only=True):
    """The body of `/v1/chat/completions`."""

    IDLE: ClassVar = {
        "best_of": 1, "store": False, "modalities": ["text"], "service_tier": "auto", "audio": None,
        "functions": [], "function_call": "none", "prediction": None, "web_search_options": None,
        "moderation": None, "prompt_cache_options": None, "prompt_cache_retention": None,
    }  # fmt: skip

    messages: Annotated[list[Message], msgspec.Meta(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    tools: Annotated[Any, like(list[Tool])] = None  # as given, since templates print them
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    separate_reasoning: bool | None = None
    stream_reasoning: bool = True
    reasoning_effort: Effort | None = None
    thinking_budget: int | None = None
    verbosity: Verbosity | None = None
    metadata: dict[str, str] | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    @property
    def max_new_tokens(self) -> int | None:
        given = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(given) > 1:
            raise refusal("max_completion_tokens", "it differs from max_tokens")
        return given.pop() if given else None

    @property
    def has_logprobs(self) -> bool:
        return self.logprobs or self.top_logprobs > 0
