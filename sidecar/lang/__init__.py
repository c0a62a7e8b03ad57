"""Multi-turn programs in SGLang's front-end language. `docs/agents.md` is the guide."""

from sidecar.lang.choices import (
    greedy_token_selection,
    token_length_normalized,
    unconditional_likelihood_normalized,
)
from sidecar.lang.engine_backend import EngineBackend, RuntimeEndpoint
from sidecar.lang.expressions import (
    assistant,
    assistant_begin,
    assistant_end,
    chat,
    gen,
    image,
    select,
    system,
    system_begin,
    system_end,
    user,
    user_begin,
    user_end,
)
from sidecar.lang.hosted import Anthropic, OpenAI
from sidecar.lang.program import (
    Program,
    flush_cache,
    function,
    get_server_args,
    get_server_info,
    set_default_backend,
)
from sidecar.lang.state import State
from sidecar.lang.tokens import Trajectory

__all__ = [
    "Anthropic",
    "EngineBackend",
    "OpenAI",
    "Program",
    "RuntimeEndpoint",
    "State",
    "Trajectory",
    "assistant",
    "assistant_begin",
    "assistant_end",
    "chat",
    "flush_cache",
    "function",
    "gen",
    "get_server_args",
    "get_server_info",
    "greedy_token_selection",
    "image",
    "select",
    "set_default_backend",
    "system",
    "system_begin",
    "system_end",
    "token_length_normalized",
    "unconditional_likelihood_normalized",
    "user",
    "user_begin",
    "user_end",
]
