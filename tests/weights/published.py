"""Writes quantized checkpoints by each format's specification, with torch alone.

Each function takes a weight, and gives the files' tensors for it and the values they stand for.
"""

import json
import re
import shutil
from functools import partial

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.tiny import Tiny

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP4 = torch.tensor([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4])
FP4 = torch.cat([FP4, -FP4])
_QUANTILES = [torch.linspace(0.9677083, 0.5, count)[:-1] for count in (8, 9)]
NF4 = torch.cat(
    [
        -torch.special.ndtri(_QUANTILES[0]),
        torch.zeros(1),
        torch.special.ndtri(_QUANTILES[1]).flip(0),
    ]
)
NF4 = NF4 / NF4.max()


def words(fields, bits):
    """Along the last axis, the first field lowest."""
    shifts = torch.arange(0, 32, bits)
    return (fields.long().unflatten(-1, (-1, len(shifts))) << shifts).sum(-1).int().contiguous()


def in_8_bits(weight, dtype=FP8, block=(1, 10**6), name="weight_scale"):
    (height, width), top = block, 448 if dtype == FP8 else 127
    peaks = [[each.abs().max() for each in band.split(width, 1)] for band in weight.split(height)]
    scales = torch.tensor(peaks) / top
    each = scales[torch.arange(len(weight)) // height][:, torch.arange(weight.shape[1]) // width]
    values = (weight / each if dtype == FP8 else (weight / each).round()).to(dtype)
    return {"weight": values, name: scales}, values.float() * each


def fp8_for_the_tensor(weight):
    tensors, meant = in_8_bits(weight, block=(10**6, 10**6))
    scalars = {"weight_scale": tensors["weight_scale"][0, 0], "input_scale": torch.tensor(0.1)}
    return tensors | scalars, meant


def integers(weight, bits, group, is_reordered=False, is_symmetric=False):
    """Unsigned values, steps, zero points, each input's group, and what they stand for."""
    inputs, top = weight.shape[1], 2**bits - 1
    groups = torch.arange(inputs) // (group or inputs)
    if is_reordered:
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))]
    members = [weight[:, groups == each] for each in groups.unique()]
    low, high = (torch.stack([end(x, 1) for x in members], 1) for end in (torch.amin, torch.amax))
    steps = (2 * high.maximum(-low) / top if is_symmetric else (high - low) / top).half()
    zeros = (
        torch.full_like(low, 2 ** (bits - 1))
        if is_symmetric
        else (-low / steps).round().clamp(1, top)
    )
    values = ((weight / steps[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    return values, steps, zeros, groups.int(), (values - zeros[:, groups]) * steps[:, groups]


def awq(weight, group):
    values, steps, zeros, _, meant = integers(weight, 4, group)
    qweight, qzeros = (
        words(each.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)
        for each in (values, zeros)
    )
    return {"qweight": qweight, "qzeros": qzeros, "scales": steps.T}, meant


def gptq(weight, bits, group, is_reordered=False, less=1):
    values, steps, zeros, groups, meant = integers(weight, bits, group, is_reordered)
    tensors = {"qweight": words(values, bits).T, "qzeros": words(zeros.T - less, bits)}
    return tensors | {"scales": steps.T, "g_idx": groups}, meant


def pack_quantized(weight, bits, group, is_symmetric, is_reordered=False):
    values, steps, zeros, groups, meant = integers(weight, bits, group, is_reordered, is_symmetric)
    tensors = {"weight_packed": words(values, bits), "weight_scale": steps.float()}
    tensors |= {"weight_shape": torch.tensor(weight.shape)}
    tensors |= {} if is_symmetric else {"weight_zero_point": words(zeros.T, bits).T}
    return tensors | ({"weight_g_idx": groups} if is_reordered else {}), meant


def mxfp4(weight):
    """`[expert, input, output]`, as gpt-oss has it."""
    groups = weight.mT.unflatten(-1, (-1, 32))
    powers = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    codes = ((groups / 2**powers)[..., None] - E2M1).abs().argmin(-1)
    blocks, scales = codes[..., ::2] | codes[..., 1::2] << 4, powers[..., 0] + 127
    meant = (E2M1[codes] * 2**powers).flatten(-2).mT
    return {"blocks": blocks.byte(), "scales": scales.byte()}, meant


def bitsandbytes_4bit(weight, kind):
    book, blocks = {"nf4": NF4, "fp4": FP4}[kind], weight.reshape(-1, 64)
    peaks = blocks.abs().amax(1, keepdim=True)
    codes = ((blocks / peaks)[..., None] - book).abs().argmin(-1)
    state = {"quant_type": kind, "blocksize": 64, "dtype": "float32", "shape": [*weight.shape]}
    return {
        "weight": (codes[:, ::2] << 4 | codes[:, 1::2]).byte().view(-1, 1),
        "weight.absmax": peaks[:, 0],
        "weight.quant_map": book.clone(),
        f"weight.quant_state.bitsandbytes__{kind}": torch.tensor(
            [*json.dumps(state).encode()]
        ).byte(),
    }, (book[codes] * peaks).view(weight.shape)


def bitsandbytes_8bit(weight):
    tensors, meant = in_8_bits(weight, torch.int8)
    rest = {"SCB": tensors.pop("weight_scale")[:, 0] * 127, "weight_format": torch.tensor(0).byte()}
    return tensors | rest, meant


def compressed(packing, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors", "format": f"{packing}-quantized",
        "config_groups": {"group_0": group}, "ignore": ["lm_head"],
        "quantization_status": "compressed",
    }  # fmt: skip


_FLOATS, _INT4 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 4}
_INT8, _GPTQ = {"type": "int", "num_bits": 8}, {"quant_method": "gptq", "sym": False}
_BY_TOKEN = {"strategy": "token", "dynamic": True, "symmetric": True}
_BNB = {"quant_method": "bitsandbytes"}
FORMATS = {
    "block-fp8": (
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        partial(in_8_bits, block=(128, 128), name="weight_scale_inv"),
    ),
    "fp8": ({"quant_method": "fp8", "activation_scheme": "static"}, fp8_for_the_tensor),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8"}, fp8_for_the_tensor),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"},
        partial(awq, group=128),
    ),
    "gptq": (
        _GPTQ | {"bits": 4, "group_size": -1, "checkpoint_format": "gptq_v2"},
        partial(gptq, bits=4, group=0, less=0),
    ),
    "gptq-act-order": (
        _GPTQ | {"bits": 4, "group_size": 64, "desc_act": True},
        partial(gptq, bits=4, group=64, is_reordered=True),
    ),
    "gptq-8": (_GPTQ | {"bits": 8, "group_size": 128}, partial(gptq, bits=8, group=128)),
    "ct-fp8-channel": (compressed("float", **_FLOATS, strategy="channel"), in_8_bits),
    "ct-fp8-tensor": (
        compressed("float", _FLOATS | {"strategy": "tensor"}, **_FLOATS, strategy="tensor"),
        fp8_for_the_tensor,
    ),
    "ct-fp8-block": (
        compressed("float", **_FLOATS, strategy="block", block_structure=[128, 128]),
        partial(in_8_bits, block=(128, 128)),
    ),
    "ct-int8": (
        compressed("int", **_INT8, strategy="channel"),
        partial(in_8_bits, dtype=torch.int8),
    ),
    "ct-w8a16": (
        compressed("pack", **_INT8, strategy="channel"),
        partial(pack_quantized, bits=8, group=0, is_symmetric=True),
    ),
    "ct-int4": (
        compressed("pack", **_INT4, strategy="group", group_size=32),
        partial(pack_quantized, bits=4, group=32, is_symmetric=True),
    ),
    "ct-int4-zeros": (
        compressed("pack", **_INT4, strategy="group", group_size=128, symmetric=False),
        partial(pack_quantized, bits=4, group=128, is_symmetric=False),
    ),
    "ct-int4-act-order": (
        compressed("pack", **_INT4, strategy="group", group_size=64, actorder="group"),
        partial(pack_quantized, bits=4, group=64, is_symmetric=True, is_reordered=True),
    ),
    "ct-fp8-dynamic": (
        compressed("float", _FLOATS | _BY_TOKEN, **_FLOATS, strategy="channel"),
        in_8_bits,
    ),
    "ct-w8a8": (
        compressed("int", _INT8 | _BY_TOKEN, **_INT8, strategy="channel"),
        partial(in_8_bits, dtype=torch.int8),
    ),
    "mxfp4": ({"quant_method": "mxfp4"}, mxfp4),
    "nf4": (
        _BNB | {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
        partial(bitsandbytes_4bit, kind="nf4"),
    ),
    "fp4": (
        _BNB | {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
        partial(bitsandbytes_4bit, kind="fp4"),
    ),
    "bnb-int8": (_BNB | {"load_in_8bit": True}, bitsandbytes_8bit),
}


def publish(tiny, folder, name, left_out="nothing", encode=None):
    """The checkpoint, in two shards that part each weight's tensors, with its dequantized model."""
    config, by_specification = FORMATS[name]
    pattern = r"experts\.\w+_proj$" if name == "mxfp4" else r"layers.*(proj\w*|\.w\d|c_fc)\.weight$"
    stored, meant = {}, load_file(tiny.path / "model.safetensors")
    for key, weight in meant.items():
        if re.search(pattern, key) and not re.search(left_out, key):
            pieces, meant[key] = (encode or by_specification)(weight)
            stem = key.removesuffix("weight") if key.endswith("weight") else f"{key}_"
            stored |= {stem + piece: each for piece, each in pieces.items()}
        else:
            stored[key] = weight
    shutil.copytree(tiny.path, folder, dirs_exist_ok=True)
    save_file({key: each.contiguous() for key, each in meant.items()}, folder / "model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # its file goes away
    (folder / "model.safetensors").unlink()
    places = {key: f"{i % 2}.safetensors" for i, key in enumerate(stored)}
    for file in {*places.values()}:
        own = {key: each.contiguous() for key, each in stored.items() if places[key] == file}
        save_file(own, folder / file)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": places})
    )
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(fields | {"quantization_config": config}))
    return Tiny(model, folder)
