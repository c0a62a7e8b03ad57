"""Saves a draft head that learns with the trainer's checkpoints, as nothing else keeps it."""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from sidecar.engine import Engine
from sidecar.interface import EngineInterface


class _HeadSaver(TrainerCallback):
    """Writes `draft_head` into each checkpoint's folder."""

    def __init__(self, engine: EngineInterface) -> None:
        self._engine = engine

    def on_save(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        checkpoint = f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"
        self._engine.save_draft_head(Path(args.output_dir, checkpoint, "draft_head"))


def save_head_in_checkpoints(trainer: Any, engine: EngineInterface) -> None:
    """That of the first engine, all of whose ranks must ask. A server's outlives the trainer."""
    info = engine.get_server_info()
    is_first = trainer.accelerator.process_index < (
        info["tp_size"] if info["gather_prompts"] else 1
    )
    if isinstance(engine, Engine) and is_first:
        training = info["internal_states"][0]["draft_training"]
        if training and training["share"]:
            trainer.add_callback(_HeadSaver(engine))
