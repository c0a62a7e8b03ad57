"""A LoRA adapter's config: which layers it adapts, and at what rank and scale, as PEFT reads it."""

import json
import math
import re
import subprocess
import sys
from collections.abc import Collection
from typing import Annotated, Any

import msgspec

from sidecar.errors import WeightUpdateError

_PLAIN_NAME = r"^[\w.]{0,1024}\Z"
# `re` cannot be interrupted, so a child with one CPU second tries a caller's patterns first.
_TRIAL = """
import json, re, resource, sys
resource.setrlimit(resource.RLIMIT_CPU, (1, 1))
patterns, names = json.load(sys.stdin)
try:
    for pattern in map(re.compile, patterns):
        for name in names:
            pattern.fullmatch(name)
except Exception as problem:
    sys.exit(str(problem))
"""

_Rank = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
_Alpha = Annotated[float, msgspec.Meta(gt=-(2**31), lt=2**31)]
_Name = Annotated[str, msgspec.Meta(pattern=_PLAIN_NAME)]
_FEW, _MANY = msgspec.Meta(max_length=256), msgspec.Meta(max_length=4096)


class LoraConfig(msgspec.Struct):
    """The fields that decide what is computed, under PEFT's names."""

    r: _Rank
    lora_alpha: _Alpha
    target_modules: str | Annotated[list[str], _MANY]
    exclude_modules: str | Annotated[list[str], _MANY] | None = None
    layers_to_transform: int | Annotated[list[int], _MANY] | None = None
    layers_pattern: _Name | Annotated[list[_Name], _FEW] | None = None
    rank_pattern: Annotated[dict[str, _Rank], _MANY] | None = None
    alpha_pattern: Annotated[dict[str, _Alpha], _MANY] | None = None
    modules_to_save: Annotated[list[_Name], _FEW] | None = None
    use_rslora: bool | None = False

    def targets(self, modules: Collection[str]) -> dict[str, tuple[int, float]]:
        """The rank and the scale of those among `modules` that PEFT would adapt."""
        import peft
        from peft.tuners.tuners_utils import check_target_module_exists

        self._try_patterns(modules)
        try:
            config = peft.LoraConfig(**msgspec.structs.asdict(self))
        except ValueError as problem:
            raise WeightUpdateError(f"PEFT refuses the adapter's config: {problem}") from None
        if str(self.target_modules).lower() == "all-linear":
            config.target_modules = "(?!lm_head$).*"
        chosen = [each for each in modules if check_target_module_exists(config, each)]
        ranks = _by_module(chosen, self.rank_pattern, self.r)
        alphas = _by_module(chosen, self.alpha_pattern, self.lora_alpha)
        return {
            module: (rank, alphas[module] / (math.sqrt(rank) if self.use_rslora else rank))
            for module, rank in ranks.items()
        }

    def _try_patterns(self, modules: Collection[str]) -> None:
        for field in ("target_modules", "exclude_modules", "rank_pattern", "alpha_pattern"):
            value = getattr(self, field)
            given = [value] if isinstance(value, str) else value if isinstance(value, dict) else ()
            patterns = [
                each if isinstance(value, str) else rf"(.*\.)?({each})$"  # as PEFT reads a key
                for each in given
                if not re.match(_PLAIN_NAME, each) and each != "all-linear"
            ]
            if not patterns:
                continue
            trial = subprocess.run(
                [sys.executable, "-I", "-S", "-c", _TRIAL],
                input=json.dumps([patterns, [*modules]]), capture_output=True, text=True,
            )  # fmt: skip
            if trial.returncode:
                reason = trial.stderr.strip()[-200:] or "it takes more than a second to match"
                raise WeightUpdateError(f"{field} has a bad regular expression: {reason}")


def _by_module(modules: list[str], patterns: dict[str, Any] | None, default: Any) -> dict[str, Any]:
    """The first pattern that fits counts. One at a time, so that `re` compiles each only once."""
    from peft.utils.other import get_pattern_key

    values = dict.fromkeys(modules, default)
    for pattern, value in reversed((patterns or {}).items()):
        values |= {each: value for each in modules if get_pattern_key([pattern], each) == pattern}
    return values
