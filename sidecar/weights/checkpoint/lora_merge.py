"""Merges the LoRA adapter in a checkpoint's folder into the weights, as they are read."""

from collections.abc import Iterable, Iterator

import torch

from sidecar.errors import ConfigError, WeightUpdateError, name_some
from sidecar.models.hf_config import Spec
from sidecar.models.transformers_spec import TransformersSpec
from sidecar.weights.folder import Folder
from sidecar.weights.lora.reader import adapter_files, check_adapter_config, read_adapter
from sidecar.weights.names import WeightNames
from sidecar.weights.rounding import Rounding


class LoraMerge:
    """Checks the adapter against the model, and adds it to the stream of a checkpoint's tensors."""

    def __init__(self, folder: Folder, spec: Spec) -> None:
        self._path, layout = folder.path, spec.layout
        self._names = names = WeightNames(layout)
        fields, tensors = adapter_files(folder)
        try:
            config = check_adapter_config(fields, is_merged=True)
            ends = [f"{module}." for module in config.modules_to_save or ()]
            saved = {name: each for name, each in tensors if any(end in name for end in ends)}
            self._pairs = read_adapter(config, [x for x in tensors if x[0] not in saved], names)
        except WeightUpdateError as problem:
            raise self._refusal(str(problem)) from None
        self._saved = {names.resolve(name) or name: each for name, each in saved.items()}
        self._transposed = _transposed_weights(spec)
        tied = {*names.aliases, *names.aliases.values()}
        if changed := tied.intersection([*self._pairs, *self._saved]):
            raise self._refusal(f"it changes {min(changed)}, which is tied to another tensor")
        shapes = layout.shapes
        for name, (down, up, _) in self._pairs.items():
            shape = shapes[name][:: -1 if name in self._transposed else 1]
            if up.shape[1:] != (len(down),) or (len(up), down.shape[1]) != shape:
                raise self._refusal(f"its factors do not fit {name}, of {list(shapes[name])}")

    def apply(
        self, stored: Iterable[tuple[str, torch.Tensor]], rounding: Rounding
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Merged weights are rounded without bias, as nearest would lose most of the adapter."""
        left = dict(self._pairs)
        for given, tensor in stored:
            name = self._names.resolve(given) or given
            if name in self._saved:
                continue
            if pair := left.pop(name, None):
                change = pair.up.float() @ pair.down.float() * pair.scale
                change = change.T if name in self._transposed else change
                if change.shape == tensor.shape:  # a wrong one is left for the update to name
                    tensor = rounding.unbiased(name, change + tensor)
            yield given, tensor
        if left:
            raise self._refusal(f"the checkpoint has no {name_some(left)}")
        yield from self._saved.items()

    def _refusal(self, reason: str) -> ConfigError:
        return ConfigError(f"cannot merge the adapter in {self._path!r}: {reason}")


def _transposed_weights(spec: Spec) -> set[str]:
    """GPT-2's are `[input, output]`. PEFT goes by the layer, whatever `fan_in_fan_out` says."""
    from transformers.pytorch_utils import Conv1D

    if not isinstance(spec, TransformersSpec):
        return set()
    modules = spec.layout.meta_model.named_modules()
    return {f"{name}.weight" for name, module in modules if isinstance(module, Conv1D)}
