"""Reads a draft head from files of its own, or from among those of its model."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import torch

from sidecar.errors import ConfigError
from sidecar.models.drafts.mtp import mtp_prefix
from sidecar.models.drafts.spec import DRAFT_TO_TARGET
from sidecar.models.json_types import check_types
from sidecar.weights.checkpoint.reader import Checkpoint
from sidecar.weights.folder import read_tensors

_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
_WHOLE_FILES = ("model.safetensors", "pytorch_model.bin")


class DraftCheckpoint(Checkpoint):
    """Of a checkpoint with an MTP layer, only that layer is read, and only its shards fetched."""

    @cached_property
    def names(self) -> dict[str, str]:
        """Each tensor's file. There are none in a folder without weights, or in GGUF."""
        for whole, index in () if self.is_gguf else zip(_WHOLE_FILES, _INDEXES, strict=True):
            if file := self.base.find(whole):
                return {name: whole for name, _ in read_tensors(file)}
            if listing := self.base.read_json(index):
                places = listing.get("weight_map")
                return check_types(places, dict[str, str], f"{index}'s weight_map")
        return {}

    @cached_property
    def mtp_prefix(self) -> str | None:
        return mtp_prefix(self.names)

    def weight_files(self) -> list[Path]:
        if not self.mtp_prefix:
            return super().weight_files()
        wanted = {file for name, file in self.names.items() if self._is_of_head(name)}
        shards = {each: self.base.find(each) for each in sorted(wanted)}
        if missing := [each for each, file in shards.items() if file is None]:
            raise ConfigError(f"{self.base.path!r} lacks the shard {missing[0]}")
        return [file for file in shards.values() if file]

    def _stored(self) -> Iterator[tuple[str, torch.Tensor]]:
        return (storable(*pair) for pair in super()._stored() if self._is_of_head(pair[0]))

    @cached_property
    def _merge(self) -> None:
        """An adapter beside the files is the model's."""

    def _is_of_head(self, name: str) -> bool:
        if not (prefix := self.mtp_prefix):
            return True
        rest = name.removeprefix(prefix)
        return rest != name and (rest.startswith("layers.0.") or not rest.startswith("layers."))


def storable(name: str, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
    """EAGLE-3's maps between its vocabulary and the target's are integers, and we store floats."""
    is_map = name.rpartition(".")[2] in (DRAFT_TO_TARGET, "t2d")
    return name, tensor.float() if is_map else tensor
