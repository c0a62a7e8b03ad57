"""Reads a checkpoint from a folder, a GGUF file or the Hugging Face Hub."""

import logging
import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from sidecar.errors import ConfigError, WeightUpdateError
from sidecar.models.hf_config import read_spec
from sidecar.models.json_types import check_types
from sidecar.models.layout import Layout
from sidecar.models.overrides import with_overrides
from sidecar.models.spec import HEAD
from sidecar.models.transformers_layout import TransformersLayout
from sidecar.notices import warn
from sidecar.weights.checkpoint.conversion import converted
from sidecar.weights.checkpoint.gguf_file import GgufFile
from sidecar.weights.checkpoint.lora_merge import LoraMerge
from sidecar.weights.checkpoint.quantization_config import PACKED, Quantization, read_quantization
from sidecar.weights.checkpoint.quantized_tensors import QuantizedTensors
from sidecar.weights.folder import Folder, read_tensors
from sidecar.weights.lora.reader import ADAPTER_CONFIG
from sidecar.weights.names import WeightNames
from sidecar.weights.rounding import Rounding
from sidecar.weights.store import WeightStore
from sidecar.weights.writer import UpdateOptions, WeightWriter

_EosIds: Any = int | list[int | None] | None
_Stored = Iterable[tuple[str, torch.Tensor]]


class Checkpoint:
    """The model that transformers would load from a path, with the adapter that the path holds.

    `folder` is the path's own. `base` has the config and the weights: it is the same folder, or
    the model that the adapter names.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        revision: str | None = None,
        load_format: str | None = None,
        overrides: dict[str, Any] | None = None,
        model_impl: str = "auto",
    ) -> None:
        if not (isinstance(path, str | os.PathLike) and path):
            raise ConfigError(f"model_path must be a folder or a name on the Hub, not {path!r:.60}")
        self.folder = Folder(path, revision)
        self.path, self.read_json = self.folder.path, self.folder.read_json
        self._overrides, self._model_impl = overrides or {}, model_impl
        self.is_gguf = os.path.isfile(self.folder.local)
        is_named_so = self.path.endswith(".gguf") and not os.path.isdir(self.folder.local)
        if not self.is_gguf and (is_named_so or load_format == "gguf"):
            raise ConfigError(f"there is no GGUF file at {self.path!r}; pass a local file's path")
        self._gguf = GgufFile(self.folder.local) if self.is_gguf else None
        self._passed_over: set[str] = set()
        self._adapter_config = self.read_json(ADAPTER_CONFIG)
        self.has_adapter = self._adapter_config is not None
        self.base = self._base_of_adapter() if self.has_adapter else self.folder

    @cached_property
    def config(self) -> dict[str, Any]:
        """config.json, with the overrides applied."""
        fields = self._gguf.config if self._gguf else self.base.read_json("config.json")
        if fields is None:
            raise self.base.lacks("config.json")
        is_stated = self._gguf or fields.get("quantization_config")
        if not is_stated and (older := self.base.read_json("hf_quant_config.json")):  # ModelOpt's
            fields = fields | {"quantization_config": older | {"quant_method": "modelopt"}}
        return with_overrides(fields, self._overrides)

    @cached_property
    def quantization(self) -> Quantization | None:
        return read_quantization(self.config.get("quantization_config"))

    def shown_by_tensors(self, layout: Layout, is_dummy: bool) -> dict[str, Any]:
        """Fields for the config that only the stored tensors can tell. It reads them once."""
        fields: dict[str, Any] = {}
        may_untie = not (is_dummy or self._gguf) and HEAD in layout.aliases
        is_read = may_untie or (self.quantization and not is_dummy)
        stored: _Stored = self._stored() if is_read else ()
        if self.quantization:
            stored = [*stored]
            fields[PACKED] = self._packed_parameters(stored, layout, is_dummy)
        if may_untie and _has_own_head(stored, layout):
            fields["tie_word_embeddings"] = False
        return fields

    def eos_ids(self, vocab_size: int) -> frozenset[int]:
        """The EOS ids of the config, with its overrides, and of the generation config."""
        ids: set[int | None] = set()
        for file, fields in [
            ("config.json", self.config),
            ("config.json", self.config.get("text_config") or {}),
            ("generation_config.json", self.base.read_json("generation_config.json") or {}),
        ]:
            given = fields.get("eos_token_id")
            listed = check_types(given, _EosIds, f"{file}'s eos_token_id", strict=False)
            ids.update(listed if isinstance(listed, list) else [listed])
        stated = {each for each in ids if each is not None}
        if outside := {each for each in stated if not 0 <= each < vocab_size}:
            warn(
                f"eos_token_id has {min(outside)}, which a model of {vocab_size} tokens never "
                "samples"
            )
        return frozenset(stated - outside)

    def tensors(self, rounding: Rounding, weights: WeightStore) -> Iterator[tuple[str, Any]]:
        """Read them one at a time. Only those that the adapter is merged into are rounded.

        Quantized ones stay so where `weights` can hold them as they are.
        """
        if self._gguf:
            return self._gguf.tensors()
        stored: Iterator[tuple[str, Any]] = self._stored()
        if self.quantization:
            stored = QuantizedTensors(stored, self.quantization).read(weights, not self._merge)
        if isinstance(rounding.layout, TransformersLayout):
            stored = converted(stored, rounding.layout)
        stored = self._without_other_heads(stored, WeightNames(rounding.layout))
        return self._merge.apply(stored, rounding) if self._merge else stored

    def load_into(self, rounding: Rounding, weights: WeightStore) -> None:
        """Without a `trainer_dtype`, wider tensors are rounded to nearest, as transformers does."""
        options = UpdateOptions(rounding if rounding.trainer_dtype else None, is_checkpoint=True)
        try:
            WeightWriter(weights, None, options).apply(self.tensors(rounding, weights))
        except WeightUpdateError as problem:
            raise ConfigError(f"{self.path!r} does not fit its config: {problem}") from None
        if weights.invalid:
            raise ConfigError(f"{self.path!r} lacks tensors. {weights.name_invalid()}")
        weights.adapted = {*weights.names.parts} if self.has_adapter else set()
        weights.mark_as_initial()

    def weight_files(self) -> list[Path]:
        """Return the files' paths, after downloading them and the adapter if need be."""
        if self._gguf:
            self._gguf.check_whole()
            return [self._gguf.file]
        _ = self._merge
        names = ["model.safetensors", "pytorch_model.bin"]
        names = [each for name in names for each in (name, f"{name}.index.json")]
        if chosen := self.config.get("transformers_weights"):
            names = [str(chosen)]
        for name in names:
            if file := self.base.find(name):
                return self._shards(name) if name.endswith(".index.json") else [file]
        raise self.base.lacks(
            f"{chosen or 'model.safetensors or pytorch_model.bin'}; "
            'pass load_format="dummy" to start without weights'
        )

    def _stored(self) -> Iterator[tuple[str, torch.Tensor]]:
        return (pair for file in self.weight_files() for pair in read_tensors(file))

    def _packed_parameters(self, stored: _Stored, layout: Layout, is_dummy: bool) -> list[str]:
        """The matrices that stay quantized: those of which the files quantize every part."""
        assert self.quantization
        names = WeightNames(layout)
        if is_dummy:
            parts = {*filter(self.quantization.covers, names.parts)}
        elif self.has_adapter or isinstance(layout, TransformersLayout):
            why = "an adapter is merged in" if self.has_adapter else "transformers' layers run it"
            warn(f"{self.path!r} is dequantized, and takes the whole model's memory, since {why}")
            return []
        else:
            found = QuantizedTensors(stored, self.quantization).weights
            parts = {x for name in found for x in names.parts_of.get(names.resolve(name) or "", ())}
        matrices = (each for each in layout.parameters if each.is_projection or each.is_transposed)
        return [each.name for each in matrices if parts.issuperset(each.parts)]

    def _without_other_heads(
        self, stored: Iterator[tuple[str, torch.Tensor]], names: WeightNames
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Within the model, a stray tensor is a sign of the wrong config, and stays an error."""
        for name, tensor in stored:
            is_stray = torch.is_tensor(tensor) and names.is_beside_the_model(name)
            if not is_stray or names.is_unused(name):
                yield name, tensor
            elif name not in self._passed_over:
                self._passed_over.add(name)
                logging.getLogger("sidecar").warning("%s: %r is left unread", self.path, name)

    @cached_property
    def _merge(self) -> LoraMerge | None:
        if not self.has_adapter:
            return None
        spec = read_spec(self.config, self.read_json, False, self._model_impl)
        return LoraMerge(self.folder, spec)

    def _base_of_adapter(self) -> Folder:
        """transformers takes the weights beside an adapter only from a local folder."""
        name = self._adapter_config.get("base_model_name_or_path")
        is_whole = os.path.isdir(self.folder.local) and self.folder.find("config.json")
        if is_whole or name == self.path:
            return self.folder
        if not (isinstance(name, str) and name):
            raise ConfigError(
                f"{self.path!r} holds an adapter, and its base_model_name_or_path is {name!r:.60}"
            )
        base = Folder(name, self._adapter_config.get("revision"))
        if base.find(ADAPTER_CONFIG):
            raise ConfigError(f"{self.path!r} adapts {name!r}, which holds an adapter of its own")
        return base

    def _shards(self, index: str) -> list[Path]:
        listed = self.base.read_json(index).get("weight_map")
        places = check_types(listed, dict[str, str], f"{index}'s weight_map")
        shards = {each: self.base.find(each) for each in sorted({*places.values()})}
        if missing := [each for each, file in shards.items() if file is None]:
            raise ConfigError(f"{self.base.path!r} lacks the shard {missing[0]}")
        return [file for file in shards.values() if file]


def _has_own_head(stored: _Stored, layout: Layout) -> bool:
    """Whether the head differs from the embedding that the config ties it to.

    A sample of rows tells. If only others differ, the load refuses them.
    """
    names, tied = WeightNames(layout), {HEAD, layout.aliases[HEAD]}
    rows = [x[:: len(x) // 256 + 1] for name, x in stored if names.resolve(name) in tied]
    return len(rows) == 2 and not torch.equal(*rows)
