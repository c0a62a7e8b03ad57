"""Converts a checkpoint's tensors by transformers' own tables, for a model on its layers."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from sidecar.errors import ConfigError
from sidecar.models.transformers_layout import TransformersLayout
from sidecar.weights.names import WeightNames

_Pair = tuple[str, torch.Tensor]


def converted(stored: Iterable[_Pair], layout: TransformersLayout) -> Iterator[_Pair]:
    """Those that are split, joined or turned come last, and until then stay in their files."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    model, names = layout.meta_model, WeightNames(layout)
    steps, own = get_model_conversion_mapping(model), model.state_dict()
    renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
    converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
    experts = {part for each in layout.parameters if each.num_experts for part in each.parts}
    held = defaultdict[str, list[Any]](list)
    for given, tensor in stored:
        name, pattern = loading.rename_source_key(
            given, renamings, converters, layout.backbone, own
        )
        if name not in own:
            yield name if names.is_unused(name) and not names.resolve(given) else given, tensor
        elif pattern is None:
            yield name, tensor
        elif names.resolve(given) in experts:  # the store takes these one by one
            yield given, tensor
        else:
            held[name].append((given, pattern, tensor))
    for name, sources in held.items():
        sources.sort(key=lambda source: loading.dot_natural_key(source[0]))
        converter = copy.deepcopy(next(x for x in converters if sources[0][1] in x.source_patterns))
        for given, pattern, tensor in sources:
            converter.add_tensor(name, given, pattern, tensor)
        try:
            made = converter.convert(name, model=model, config=model.config)
        except Exception as problem:
            raise ConfigError(f"transformers cannot make {name} of {given}: {problem}") from problem
        yield from ((key, x[0] if isinstance(x, list) else x) for key, x in made.items())
