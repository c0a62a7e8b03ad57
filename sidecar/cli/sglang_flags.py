"""Reads the flags of SGLang's server that `sidecar serve` lacks, for the engine to judge."""

import json
from collections.abc import Sequence
from typing import Any

from sidecar.config import EngineConfig
from sidecar.protocol.launch_arguments import IDLE_ARGUMENTS

# The flags that are not spelt as their argument is.
_SPELLINGS = {
    "--pp": "pp_size",
    "--pipeline-parallel-size": "pp_size",
    "--ep": "ep_size",
    "--expert-parallel-size": "ep_size",
    "--decode-context-parallel-size": "dcp_size",
    "--attention-context-parallel-size": "attn_cp_size",
    "--moe-data-parallel-size": "moe_dp_size",
    "--fp8-gemm-backend": "fp8_gemm_runner_backend",
    "--fp4-gemm-backend": "fp4_gemm_runner_backend",
    "--elastic-ep-join-rank-offset": "ep_join_rank_offset",
}


def take_sglangs_flags(words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The arguments that the words spell, and the words from the first unknown one on."""
    arguments: dict[str, Any] = {}
    rest = list(words)
    while rest and rest[0].startswith("--"):
        flag, equals, attached = rest[0].partition("=")
        name = _SPELLINGS.get(flag, flag[2:].removeprefix("no-").replace("-", "_"))
        if name not in IDLE_ARGUMENTS and name not in EngineConfig.ALIASES:
            break
        del rest[0]
        values = [_value(attached)] if equals else []
        while not equals and rest and not rest[0].startswith("--"):
            values.append(_value(rest.pop(0)))
        values = values or [not flag.startswith("--no-")]
        arguments[name] = values[0] if len(values) == 1 else values
    return arguments, rest


def _value(word: str) -> Any:
    """A number or a flag's state, or else the word itself."""
    try:
        value = json.loads(word)
    except (ValueError, RecursionError):
        return word
    return value if isinstance(value, int | float) else word
