"""Reads a checkpoint's `quantization_config`, and refuses by its field what cannot be served."""

import math
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch

from sidecar.errors import ConfigError
from sidecar.kernels.matrix import LONGEST_SPAN, MXFP4, SHORTEST_GROUP, ZERO_POINTS, Scheme

PACKED = "packed_parameters"  # what we add to a config, so that all ranks lay weights out alike
_FP8 = torch.float8_e4m3fn
_INTEGERS = {4: torch.uint8, 8: torch.int8}
_LISTS_OF_PLAIN_MODULES = (
    "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules",
    "llm_int8_skip_modules",
)  # fmt: skip


class Quantization(NamedTuple):
    """How a checkpoint's weights are quantized."""

    method: str
    scheme: Scheme  # in which the engine holds them
    group: int = 0  # the inputs that share a scale in the files, or 0 for all of a row
    has_lowered_zeros: bool = False  # GPTQ's first format stores each zero point less one
    left_out: tuple[str, ...] = ()

    def covers(self, name: str) -> bool:
        """Whether the config quantizes this weight. Where there are files, they decide."""
        module = name.removesuffix(".weight")
        return not any(
            re.match(each[3:], module)
            if each.startswith("re:")
            else fnmatchcase(f".{module}.", f"*.{each}.*")
            for each in self.left_out
        )


class _Fields:
    """One object of the config. Its errors name the field."""

    def __init__(self, given: Any, path: str) -> None:
        if not isinstance(given, dict):
            raise ConfigError(f"{path} must be an object, not {given!r:.60}")
        self.given, self.path = given, path

    def get(self, name: str, default: Any = None) -> Any:
        return default if (value := self.given.get(name)) is None else value

    def within(self, name: str) -> "_Fields":
        return _Fields(self.get(name), f"{self.path}.{name}")

    def choice(self, name: str, *served: Any, default: Any = None) -> Any:
        value = self.get(name, default)
        spelled = value.lower() if isinstance(value, str) else value
        if spelled not in served:
            raise self.refusal(name, f"the engine serves {', '.join(map(repr, served))}")
        return spelled

    def group(self, name: str, size: Any) -> int:
        if size == -1:
            return 0
        if not (isinstance(size, int) and size > 0 and size % SHORTEST_GROUP == 0):
            raise self.refusal(name, f"a group's inputs must be a multiple of {SHORTEST_GROUP}")
        return size

    def refusal(self, name: str, why: str) -> ConfigError:
        return ConfigError(f"{self.path}.{name}={self.get(name)!r:.80} is not supported: {why}")


def read_quantization(given: Any) -> Quantization | None:
    if not given:
        return None
    fields = _Fields(given, "quantization_config")
    is_bitsandbytes = fields.get("load_in_4bit") or fields.get("load_in_8bit")  # older ones
    method = fields.choice("quant_method", *_READERS, default=is_bitsandbytes and "bitsandbytes")
    if method == "modelopt" and fields.get("quantization"):
        fields = fields.within("quantization")
    left_out: list[str] = []
    for name in _LISTS_OF_PLAIN_MODULES:
        listed = fields.get(name, [])
        if not (isinstance(listed, list) and all(isinstance(each, str) for each in listed)):
            raise fields.refusal(name, "it must be a list of names")
        left_out += listed
    return _READERS[method](fields)._replace(left_out=tuple(left_out))


def _fp8(fields: _Fields) -> Quantization:
    fields.choice("fmt", "e4m3", default="e4m3")
    if fields.get("weight_block_size") is None:
        return Quantization("fp8", Scheme(_FP8))
    return _in_blocks("fp8", _FP8, fields, "weight_block_size")


def _in_blocks(method: str, storage: torch.dtype, fields: _Fields, name: str) -> Quantization:
    match fields.get(name):
        case [int(rows), int(inputs)] if rows > 0 and inputs > 0:
            group = math.gcd(fields.group(name, inputs), LONGEST_SPAN)
            return Quantization(method, Scheme(storage, group=group, block_rows=rows), inputs)
    raise fields.refusal(name, "it must be a block's rows and columns")


def _with_zero_points(method: str, bits: int, group: int, is_reordered: bool) -> Quantization:
    held, is_reordered = math.gcd(group, LONGEST_SPAN), is_reordered and group > 0
    scheme = Scheme(_INTEGERS[bits], group=held, form=ZERO_POINTS, is_reordered=is_reordered)
    return Quantization(method, scheme, group)


def _awq(fields: _Fields) -> Quantization:
    for name in ("version", "format"):
        fields.choice(name, "gemm", default="gemm")
    if fields.get("backend") == "llm-awq":
        raise fields.refusal("backend", "the engine reads AutoAWQ's packing")
    fields.choice("zero_point", True, default=True)
    group = fields.group("group_size", fields.get("group_size", 128))
    return _with_zero_points("awq", fields.choice("bits", 4, default=4), group, False)


def _gptq(fields: _Fields) -> Quantization:
    name = "checkpoint_format" if fields.get("checkpoint_format") else "format"
    version = fields.choice(name, "gptq", "gptq_v2", default="gptq")
    fields.choice("is_marlin_format", False, default=False)
    fields.choice("pack_dtype", "int32", default="int32")
    for name in ("adapter", "rotation"):
        if fields.get(name):
            raise fields.refusal(name, "the engine would leave it out")
    rules = _Fields(fields.get("dynamic", {}), f"{fields.path}.dynamic").given
    if any(changes and not rule.startswith("-:") for rule, changes in rules.items()):
        raise fields.refusal("dynamic", "it may leave modules out, but not quantize them otherwise")
    group = fields.group("group_size", fields.get("group_size", 128))
    is_reordered = bool(fields.get("desc_act") and not fields.get("static_groups"))
    found = _with_zero_points("gptq", fields.choice("bits", *_INTEGERS), group, is_reordered)
    return found._replace(has_lowered_zeros=version == "gptq")


def _compressed_tensors(fields: _Fields) -> Quantization:
    if fields.get("transform_config"):
        raise fields.refusal("transform_config", "the engine rotates no activations")
    if fields.get("sparsity_config"):
        fields.within("sparsity_config").choice("format", "dense", default="dense")
    fields.choice("format", "pack-quantized", "float-quantized", "int-quantized", "naive-quantized")
    groups = fields.within("config_groups")
    found = {_config_group(groups.within(name)) for name in groups.given}
    if len(found) != 1:
        raise fields.refusal("config_groups", "all groups must quantize alike")
    return found.pop()


def _config_group(fields: _Fields) -> Quantization:
    method, weights = "compressed-tensors", fields.within("weights")
    fields.choice("output_activations", None)
    is_float = weights.choice("type", "int", "float", default="int") == "float"
    bits = weights.choice("num_bits", *([8] if is_float else _INTEGERS), default=8)
    storage = _FP8 if is_float else _INTEGERS[bits]
    strategy = weights.choice("strategy", "tensor", "channel", "group", "block")
    is_plain = bits == 8 and weights.get("symmetric", True)
    if not is_plain and (is_float or strategy == "block"):
        raise weights.refusal("strategy" if bits == 4 else "symmetric", "not with the other fields")
    if strategy == "block":
        return _in_blocks(method, storage, weights, "block_structure")
    group = weights.group("group_size", weights.get("group_size")) if strategy == "group" else 0
    if is_float and group:
        return Quantization(method, Scheme(storage, group=math.gcd(group, LONGEST_SPAN)), group)
    if group or not is_plain:
        is_reordered = weights.get("actorder") in (True, "group", "dynamic")
        return _with_zero_points(method, bits, group, is_reordered)
    # Inputs are quantized only where the config asks for just what our products do.
    ours = {"type": weights.get("type"), "num_bits": 8, "strategy": "token", "dynamic": True}
    inputs = fields.within("input_activations").given if fields.get("input_activations") else {}
    rounds_inputs = (ours | {"symmetric": True}).items() <= inputs.items()
    return Quantization(method, Scheme(storage, rounds_inputs))


def _modelopt(fields: _Fields) -> Quantization:
    algorithm = fields.choice("quant_algo", "fp8", "fp8_per_channel_per_token")
    return Quantization("modelopt", Scheme(_FP8, algorithm != "fp8"))


def _bitsandbytes(fields: _Fields) -> Quantization:
    if not fields.get("load_in_4bit"):
        fields.choice("load_in_8bit", True)
        return Quantization("bitsandbytes", Scheme(torch.int8))
    book = fields.choice("bnb_4bit_quant_type", "nf4", "fp4", default="fp4")
    return Quantization("bitsandbytes", Scheme(torch.uint8, group=64, form=book), 64)


_READERS: dict[str, Callable[[_Fields], Quantization]] = {
    "fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": lambda _: Quantization("mxfp4", Scheme(torch.uint8, group=32, form=MXFP4), 32),
    "modelopt": _modelopt,
    "bitsandbytes": _bitsandbytes,
}
