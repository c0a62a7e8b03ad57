"""Starts the engine that the flags ask for, or connects to the server."""

import importlib
import os
import tempfile
from argparse import Namespace
from contextlib import ExitStack
from typing import Any

import torch

from sidecar.bench import roofline
from sidecar.bench.adapters import load_adapters
from sidecar.bench.clock import timed
from sidecar.bench.harness import Figures, Harness, used_gib
from sidecar.bench.model import ModelSource
from sidecar.bench.transformers_engine import TransformersEngine
from sidecar.client.client import Client
from sidecar.engine import Engine
from sidecar.errors import ConfigError
from sidecar.protocol.parsing import parse_engine_config
from sidecar.runner.resolve import choose_device

_GPU_KV_GIB, _LORA_RANK = 32, 16
_GPU_ARGUMENTS = {
    "enable_memory_saver": True, "mem_fraction_static": 0.85, "max_running_requests": 512,
    "cuda_graph_max_bs": 512,
}  # fmt: skip
SOURCE_ARGUMENTS = {"json_model_override_args", "revision", "tokenizer_path"}
_TRANSFORMERS_ARGUMENTS = {*SOURCE_ARGUMENTS, "device", "dtype", "max_total_tokens"}


def connect(flags: Namespace, stack: ExitStack) -> tuple[Harness, str, Figures]:
    """Return the harness for `--url`, with its device's name and figures as `start` does."""
    client = stack.enter_context(Client(flags.url, api_key=os.environ.get("SIDECAR_API_KEY")))
    info = client.get_server_info()
    flags.model_path = flags.model_path or info["model_path"]
    source = ModelSource(
        flags.model_path, {k: info[k] for k in SOURCE_ARGUMENTS - {"tokenizer_path"}}
    )
    harness = Harness("sidecar", client, source)
    if flags.tb_per_s and flags.tflop_per_s:
        shape = roofline.ModelShape.of(source.config, getattr(torch, info["dtype"]), info)
        harness.roofline = roofline.Roofline(shape, flags.tb_per_s * 1e12, flags.tflop_per_s * 1e12)
    return harness, "server", {}


def start(flags: Namespace, source: ModelSource, stack: ExitStack) -> tuple[Harness, str, Figures]:
    """Return the harness, the name of its device, and the time and memory of its start."""
    given = dict(flags.set)
    if flags.loras:
        given = {"enable_lora": True, "max_loras_per_batch": flags.loras} | given
        given["max_lora_rank"] = given.get("max_lora_rank") or _LORA_RANK
    engine_class = _engine_class(flags.engine, given)
    device, dtype = placement(given)
    is_cuda = device.type == "cuda"
    if is_cuda:
        stack.enter_context(torch.cuda.device(device))
    shape = roofline.ModelShape.of(source.config, dtype, given)
    bytes_per_s = 1e12 * (flags.tb_per_s or 0) or roofline.measure_bytes_per_s(device)
    flop_per_s = 1e12 * (flags.tflop_per_s or 0) or roofline.measure_flop_per_s(device, dtype)
    limits = roofline.Roofline(shape, bytes_per_s, flop_per_s)
    seed = flags.seed[0]
    trainer = (
        source.real(device, dtype) if flags.real_weights else source.random(device, dtype, seed)
    )
    gib_before_start = used_gib() if is_cuda else None

    # The engine reads only this config, and then takes the trainer's weights.
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    trainer.config.architectures = [type(trainer).__name__]
    trainer.config.save_pretrained(folder)
    arguments: dict[str, Any] = {
        "model_path": folder, "load_format": "dummy", "skip_tokenizer_init": True,
        "dtype": str(dtype).removeprefix("torch."), "random_seed": seed,
        "context_length": min(8192, source.config.max_position_embeddings),
    } | (_GPU_ARGUMENTS if is_cuda else {})  # fmt: skip
    if kv_gib := flags.kv_gib or (is_cuda and _GPU_KV_GIB):
        arguments["max_total_tokens"] = int(kv_gib * 2**30) // shape.kv_bytes
    arguments |= {key: given[key] for key in given.keys() - SOURCE_ARGUMENTS}
    if not arguments["skip_tokenizer_init"]:
        arguments["tokenizer_path"] = source.tokenizer_path

    name = device_name(device)
    if engine_class is TransformersEngine:
        engine = TransformersEngine(trainer, source.eos_ids, arguments.get("max_total_tokens"))
        return Harness(flags.engine, engine, source, trainer, limits), name, {}
    seconds, started = timed(lambda: engine_class(**arguments))
    stack.callback(started.shutdown)
    harness = Harness(flags.engine, started, source, trainer, limits, gib_before_start)
    figures = {"s": seconds, "held_gib": harness.held_gib()}
    harness.update_weights()
    if flags.loras:
        load_adapters(started, trainer, flags.loras, given["max_lora_rank"])
    return harness, name, figures


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def _engine_class(name: str, given: dict[str, Any]) -> Any:
    """Find the class of `--engine`, and refuse bad arguments before the model loads."""
    if name == "sidecar":
        parse_engine_config({"model_path": "unread"} | given)
        return Engine
    if name == "transformers":
        if unknown := given.keys() - _TRANSFORMERS_ARGUMENTS:
            raise ConfigError(f"--engine transformers has no argument {min(unknown)}")
        return TransformersEngine
    try:
        return importlib.import_module("sglang").Engine
    except ImportError as problem:
        raise ConfigError(f"--engine sglang needs the package sglang: {problem}") from None


def placement(given: dict[str, Any]) -> tuple[torch.device, torch.dtype]:
    known = {key: given.get(key) for key in ("device", "base_gpu_id", "dtype")}
    config = parse_engine_config({"model_path": "unread"} | known)
    device = choose_device(config)
    if config.dtype != "auto":
        return device, getattr(torch, config.dtype)
    return device, torch.bfloat16 if device.type == "cuda" else torch.float32
