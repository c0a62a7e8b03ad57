"""Keeps a draft head that learns in the trainer's checkpoints, as nothing else keeps it."""

import shutil
import uuid
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from sidecar.client.runtime import Runtime
from sidecar.engine import Engine
from sidecar.errors import SidecarError
from sidecar.interface import EngineInterface
from sidecar.notices import warn
from sidecar.router.launch import LaunchedRouter
from sidecar.speculative.training.folder import SavedHead

_FOLDER = "draft_head"


def keep_head_in_checkpoints(trainer: Any, engine: EngineInterface) -> None:
    """Only that of an engine which ends with this process."""
    if isinstance(engine, Engine | Runtime | LaunchedRouter):
        training = engine.get_server_info()["internal_states"][0]["draft_training"]
        if training and training["share"]:
            _HeadCheckpoints(trainer, engine)


class _HeadCheckpoints:
    """Wraps the trainer's methods: no callback learns of a resume's folder, or a save at SIGTERM.

    A head changes no sample, so a failure only warns.
    """

    def __init__(self, trainer: Any, engine: EngineInterface) -> None:
        self._trainer, self._engine = trainer, engine
        self._save, self._load = trainer._save_checkpoint, trainer._load_optimizer_and_scheduler
        trainer._save_checkpoint = self._save_with_head
        trainer._load_optimizer_and_scheduler = self._load_with_head
        if trainer.state.global_step:  # a `rollout_func` meets its trainer after the resume
            self._read(self._folder(None))

    def _save_with_head(self, model: Any, trial: Any) -> None:
        self._save(model, trial)
        trainer, info = self._trainer, self._engine.get_server_info()
        if trainer.accelerator.process_index >= (info["tp_size"] if info["gather_prompts"] else 1):
            return  # the first engine's head is saved, and all of its ranks must ask
        folder = self._folder(trial)
        try:
            self._write(folder)
        except (SidecarError, OSError) as problem:
            warn(f"{folder.parent} has no draft head: {problem}")

    def _load_with_head(self, checkpoint: str | None) -> None:
        self._load(checkpoint)
        if checkpoint:
            self._read(Path(checkpoint, _FOLDER))

    def _folder(self, trial: Any) -> Path:
        checkpoint = f"{PREFIX_CHECKPOINT_DIR}-{self._trainer.state.global_step}"
        return Path(self._trainer._get_output_dir(trial), checkpoint, _FOLDER)

    def _write(self, folder: Path) -> None:
        if self._trainer.accelerator.is_main_process:
            shutil.rmtree(folder, ignore_errors=True)  # an earlier run's, as the rest was
        if isinstance(self._engine, Engine):
            self._engine.save_draft_head(folder)
        else:  # a server writes only within a folder of its own
            shutil.move(self._engine.save_draft_head(uuid.uuid4().hex), folder)

    def _read(self, folder: Path) -> None:
        if not folder.exists():
            return
        self._engine.resume_memory_occupation(["weights"])
        try:
            head = SavedHead.read(folder)
            self._engine.update_draft_weights(head.tensors, training_steps=head.num_steps)
        except (SidecarError, OSError, SafetensorError) as problem:
            warn(f"the draft head in {folder} is not used: {problem}")
        self._engine.release_memory_occupation()
