"""Maps the name that a checkpoint or a trainer gives a tensor to the engine's name for it."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property

from sidecar.models.layout import Layout

WRAPPER_MODULES = {
    "module",  # DDP, DeepSpeed
    "_orig_mod",  # torch.compile
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "base_layer",  # PEFT
    "pretrained_model",  # value-head wrappers
}
# Old checkpoints store these, although they follow from the config.
_DERIVED = (
    "rotary_emb.inv_freq", "embeddings.position_ids", "embeddings.token_type_ids", ".attn.bias",
    ".attention.bias", ".masked_bias",
)  # fmt: skip


def unwrapped_name(name: str) -> str:
    kept = ".".join(step for step in name.split(".") if step not in WRAPPER_MODULES)
    return kept.removeprefix("base_model.model.")


class WeightNames:
    """One model's tensor names. As in transformers, the backbone's prefix may be left out."""

    def __init__(self, layout: Layout) -> None:
        self.aliases = layout.aliases
        self.tied_to = layout.aliases | {name: alias for alias, name in layout.aliases.items()}
        self.backbone = f"{layout.backbone}."
        self.parts = [part for parameter in layout.parameters for part in parameter.parts]
        self.parts_of: dict[str, tuple[str, ...]] = {part: (part,) for part in self.parts}
        self.parts_of |= {each.name: tuple(each.parts) for each in layout.parameters}
        self.parts_of |= {alias: (name,) for alias, name in layout.aliases.items()}
        self._unused, self._renames, self._layout = layout.unused, layout.renames, layout

    @cached_property
    def in_the_model(self) -> list[str]:
        """Without the names that only we fuse or split."""
        names = [*self.aliases]
        for each in self._layout.parameters:
            is_fused = not {*each.name.split(".")}.isdisjoint(self._layout.fused_modules)
            names += [each.name] if is_fused else each.parts
        return names

    def resolve(self, given: str) -> str | None:
        if given in self.parts_of:
            return given
        if (name := self.backbone + given) in self.parts_of:
            return name
        forms = (
            form
            for name in self._spellings(given)
            for form in (name, self.backbone + name, name.removeprefix(self.backbone))
        )
        return next((form for form in forms if form in self.parts_of), None)

    def not_covered_by(self, names: Iterable[str]) -> list[str]:
        covered = {part for name in names for part in self.parts_of[name]}
        return [part for part in self.parts if part not in covered]

    def is_unused(self, given: str) -> bool:
        names = (name.removeprefix(self.backbone) for name in self._spellings(given))
        return any(name.endswith(_DERIVED) or name.startswith(self._unused) for name in names)

    def is_beside_the_model(self, given: str) -> bool:
        """Whether it is of a module that the model lacks altogether, such as a value head."""
        return self._roots.isdisjoint(name.partition(".")[0] for name in self._spellings(given))

    @cached_property
    def _roots(self) -> set[str]:
        names = (form for x in self.parts_of for form in (x, x.removeprefix(self.backbone)))
        return {name.partition(".")[0] for name in names}

    def _spellings(self, given: str) -> Iterator[str]:
        yield (name := unwrapped_name(given))
        for pattern, replacement in self._renames:
            name = re.sub(pattern, replacement, name)
        yield name
