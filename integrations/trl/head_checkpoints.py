"""Saves a draft head that learns with the trainer's checkpoints, as nothing else keeps it."""

import shutil
import uuid
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from sidecar.client.runtime import Runtime
from sidecar.engine import Engine
from sidecar.interface import EngineInterface
from sidecar.notices import warn
from sidecar.router.launch import LaunchedRouter


class _HeadSaver(TrainerCallback):
    """Writes `draft_head` into each checkpoint's folder."""

    def __init__(self, engine: EngineInterface, is_new: bool) -> None:
        self._engine, self._is_new = engine, is_new

    def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if self._is_new and (folder := _folder(args, state)).exists():
            warn(f"the draft head starts anew; pass speculative_draft_model_path={str(folder)!r}")
        self._is_new = False

    def on_save(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if isinstance(self._engine, Engine):
            self._engine.save_draft_head(_folder(args, state))
        else:  # a server writes only within a folder of its own
            saved = self._engine.save_draft_head(uuid.uuid4().hex)
            shutil.copytree(saved, _folder(args, state), dirs_exist_ok=True)
            shutil.rmtree(saved)


def save_head_in_checkpoints(trainer: Any, engine: EngineInterface) -> None:
    """That of the first engine, all of whose ranks must ask, if it ends with this process."""
    info = engine.get_server_info()
    num_asking = info["tp_size"] if info["gather_prompts"] else 1
    is_ours = isinstance(engine, Engine | Runtime | LaunchedRouter)
    if is_ours and trainer.accelerator.process_index < num_asking:
        training = info["internal_states"][0]["draft_training"]
        if training and training["share"]:
            is_new = not (info["speculative_draft_model_path"] or training["steps"])
            trainer.add_callback(_HeadSaver(engine, is_new))


def _folder(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}", "draft_head")
