"""Writes a head as a folder that `speculative_draft_model_path` loads."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from sidecar.config import EngineConfig
from sidecar.errors import RequestError
from sidecar.models.drafts.mtp import new_head_config
from sidecar.models.drafts.spec import FORMAT_KEY, FORMAT_VERSION, DraftSpec, MtpSpec
from sidecar.models.spec import DecoderShape
from sidecar.runner.draft_training import is_ours
from sidecar.weights.checkpoint.reader import Checkpoint

_CONFIG, _WEIGHTS, _STAGING = "config.json", "model.safetensors", ".sidecar-head-"
_STEPS = "sidecar_training_steps"  # in the weights' metadata, so that a later save is one rename
_NOT_OF_THE_HEAD = ("quantization_config", "transformers_version", "_name_or_path", "dtype")


class SavedHead(NamedTuple):
    """What a head's folder holds."""

    config: dict[str, Any]
    tensors: dict[str, torch.Tensor]
    num_steps: int  # that it has been trained for

    @classmethod
    def read(cls, folder: Path) -> Self:
        checkpoint = Checkpoint(str(folder))
        return cls(checkpoint.config, load_file(folder / _WEIGHTS), saved_steps(checkpoint))

    def write(self, given: str) -> str:
        """Return the folder's path. It must be new, empty, or an earlier save of such a head."""
        try:
            folder = Path(given).expanduser().resolve()
            folder.mkdir(parents=True, exist_ok=True)
            self._write(folder)
        except (OSError, ValueError, RuntimeError, SafetensorError) as problem:
            reason = f"cannot save the head in the folder {given!r:.200}: {problem}"
            raise RequestError(reason, "folder") from None
        return str(folder)

    def _write(self, folder: Path) -> None:
        text = json.dumps(self.config, indent=2)
        is_empty = all(each.name.startswith(_STAGING) for each in folder.iterdir())
        if not (is_empty or _has_config(folder, json.loads(text))):
            raise FileExistsError("it has files, and is no earlier save of a head like this one")
        with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as staging:
            config, weights = files = Path(staging, _CONFIG), Path(staging, _WEIGHTS)
            config.write_text(f"{text}\n", encoding="utf-8")
            save_file(self.tensors, weights, {"format": "pt", _STEPS: str(self.num_steps)})
            weights.chmod(config.stat().st_mode)  # safetensors may ignore the umask
            for each in files:
                with each.open("rb") as file:
                    os.fsync(file.fileno())
            for each in files:
                each.replace(folder / each.name)


def config_to_save(config: EngineConfig, head: DraftSpec, target: DecoderShape) -> dict[str, Any]:
    """An MTP layer's own config would be its whole model's."""
    if isinstance(head, MtpSpec) and not is_ours(head):
        stated = head.hf_config.to_dict()
    elif path := config.speculative_draft_model_path:
        stated = Checkpoint(path, config.speculative_draft_model_revision).config
    else:
        stated = new_head_config(target)
    kept = {key: value for key, value in stated.items() if key not in _NOT_OF_THE_HEAD}
    return kept | {FORMAT_KEY: FORMAT_VERSION}


def saved_steps(checkpoint: Checkpoint) -> int:
    """How many steps we have trained the head in these files for."""
    if FORMAT_KEY not in checkpoint.config or not (file := checkpoint.base.find(_WEIGHTS)):
        return 0
    with safe_open(file, "pt") as opened:
        stated = (opened.metadata() or {}).get(_STEPS, "")
    return int(stated) if stated.isdecimal() else 0


def _has_config(folder: Path, config: Any) -> bool:
    try:
        return json.loads((folder / _CONFIG).read_bytes()) == config
    except (FileNotFoundError, ValueError):
        return False
