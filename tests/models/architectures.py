"""Tries a tiny model of each causal architecture that transformers lists.

`python -m tests.models.architectures` writes docs/model-types.md.
"""

import dataclasses
import re
import tempfile
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

import sidecar
from sidecar.models.spec import is_native
from sidecar.models.vision import VISION_FAMILIES
from tests.tiny import GREEDY, SMALL, VOCAB, random_prompt, saved

ARCHITECTURES = sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_WITH_IMAGES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys()
WRAPPERS = sorted(_WITH_IMAGES - {*ARCHITECTURES, *VISION_FAMILIES})
RIGHT, REFUSED, NOT_SMALL = "right", "refused", "transformers cannot run it this small"
OURS, PAGED = "ours", "transformers'"
UNPAGED = "transformers', **one sequence at a time**"
UNCACHED = "transformers', **one sequence at a time, and all of it again for each token**"
PAGE = Path(__file__).parents[2] / "docs" / "model-types.md"
_MOST_PARAMETERS = 3_000_000
_LAYERS = 4
_NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")
# The first pattern that fits a config's integer field gives its value.
_SIZES = {
    r"(unpadded_)?vocab_size(_per_layer_input)?": VOCAB,
    r"(pad|bos|eos|sep|cls|decoder_start)_token_id": 258,
    r"max_(position_embeddings|seq_len|target_positions)|n_positions|n_ctx": 512,
    r"attention_chunk_size": 512,
    r"hidden_size|d_model|n_embd|emb_dim|embedding_size|word_embed_proj_dim": 64,
    r"num_(hidden_|decoder_)?layers|n_layers?|(de|en)coder_layers": _LAYERS,
    r"depth|first_k_dense_replace|n_group|topk_group|(mamba_)?n_groups|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r".*(attention|_n|_num|_key|_value)_heads|n_heads?|num_heads": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim|.*_rank|.*_state(_size)?|state_size": 8,
    r".*head_dim|kv_channels|hidden_size_per_layer_input|.*chunk_size": 16,
    r".*(intermediate_size.*|ffn_(hidden_size|dim))|dff|d_inner|dim_ff|mamba_d_ssm": 32,
    r".*experts_per_tok(en)?|moe_(top)?k|top_k_experts": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"sliding_window(_size)?|window_size|attention_window_size": 24,
}
# By default these have only one kind of layer, and their checkpoints have two.
_AS_PUBLISHED = {
    "bamba": {"attn_layer_indices": [1], "mamba_d_head": 32},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
}
# Fields whose defaults are unset, or do not go with the sizes above.
_TO_FIT = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32},
    },
    "dots1": {"n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kolibri1_1": {"index_num_heads": 1},
    "longcat_flash": {"head_dim": 8, "num_layers": 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "roc_bert": {"shape_vocab_size": 8, "pronunciation_vocab_size": 8, "pad_token_id": 0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attn_layer_offset": 0, "attn_layer_period": 2, "attention_head_dim": 32},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def small_fields(kind):
    fields = {}
    for field in dataclasses.fields(kind):
        if field.name in kind.sub_configs:
            inner = type(getattr(kind(), field.name, None))
            if dataclasses.is_dataclass(inner):
                fields[field.name] = small_fields(inner) | {"model_type": inner.model_type}
        elif field.name == "initializer_range":
            fields[field.name] = 0.15
        elif field.name == "is_decoder":
            fields[field.name] = True
        elif type(field.default) is int or (field.default is None and field.name in _NEEDED):
            sizes = (n for pattern, n in _SIZES.items() if re.fullmatch(pattern, field.name))
            fields[field.name] = next(sizes, field.default)
    return fields


def make_small(model_type, folder, **fields):
    kind, auto = transformers.CONFIG_MAPPING[model_type], transformers.AutoModelForCausalLM
    config = kind(**small_fields(kind) | (_AS_PUBLISHED | _TO_FIT).get(model_type, {}) | fields)
    if model_type in WRAPPERS:
        auto = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        assert auto.from_config(config).num_parameters() < _MOST_PARAMETERS
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation="eager")
    tiny = saved(model.float().eval(), folder)
    assert tiny.logits(random_prompt(50)).isfinite().all()
    return tiny


def verdict(model_type, folder):
    """With the engine's kind of layers, or the reason. It raises if the engine is wrong."""
    try:
        tiny = make_small(model_type, folder)
    except Exception as problem:
        return NOT_SMALL, repr(problem)[:150]
    try:
        with warnings.catch_warnings(record=True) as notes:
            warnings.simplefilter("always")
            engine = sidecar.Engine(
                folder,
                skip_tokenizer_init=True,
                chunked_prefill_size=30,
                **SMALL | {"max_total_tokens": 512},
            )
    except sidecar.ConfigError as problem:
        return REFUSED, str(problem)
    with engine:
        check(engine, tiny)
    said = " ".join(str(each.message) for each in notes)
    if "one sequence at a time" in said:
        return RIGHT, UNCACHED if "again for each token" in said else UNPAGED
    return RIGHT, OURS if is_native(tiny.model.config) else PAGED


def check(engine, tiny):
    """Two prompts with a common prefix, a second turn, and the first prompt after an update."""

    def generate(prompts):
        return engine.generate(None, GREEDY, prompts, return_logprob=True, verbatim=True)

    prompts = [random_prompt(41), random_prompt(35) + [7] * 9]
    for reply in generate(prompts):
        tiny.assert_logprobs(reply, tolerance=1e-3)
    tiny.assert_logprobs(generate(prompts[1] + reply["output_ids"] + [9] * 3), tolerance=1e-3)
    engine.update_weights_from_model((trained := tiny.trained()).model)
    trained.assert_logprobs(generate(prompts[0]), tolerance=1e-3)


def short(reason):
    if "does not fit its config" in reason:
        return "its checkpoint names its tensors in a way that the engine does not know"
    return re.sub(r"model type .* cannot run: |(: '| \(\[).*", "", reason)


def page():
    names = {kind: defaultdict(list) for kind in (RIGHT, REFUSED, NOT_SMALL)}
    counts = Counter()
    for name in sorted(ARCHITECTURES + WRAPPERS):
        with tempfile.TemporaryDirectory() as folder:
            kind, detail = verdict(name, folder)
        names[kind]["" if kind == NOT_SMALL else short(detail)].append(f"`{name}`")
        counts[kind, name in WRAPPERS] += 1
        counts[UNPAGED] += detail in (UNPAGED, UNCACHED) and name not in WRAPPERS

    def rows(kind):
        return "\n".join(
            f"| {key} | {', '.join(each)} |" for key, each in sorted(names[kind].items())
        )

    return f"""# Model types

Look up a checkpoint's `model_type` here to see whether it runs.

`python -m tests.models.architectures` writes this page. It builds a tiny model of each causal type
in transformers {transformers.__version__}, and compares the engine's logprobs with that model's,
on the CPU: in chunks, from a cached prefix, in a second turn and after an update. Of those that it
can build, {counts[RIGHT, False]} are right and {counts[REFUSED, False]} are refused at the start.
Of the right ones, {counts[UNPAGED]} run [one sequence at a time](models.md#other-decoders),
which is slow.

It also tries the text of multimodal types whose images
[we do not take](models.md#images-and-videos). Of those,
{counts[RIGHT, True]} are right and {counts[REFUSED, True]} are refused. The tiny models have their
configs' defaults, so a checkpoint with other options may be refused, or run in a slower row.

## Served

| [Layers](models.md) | Types |
|---|---|
{rows(RIGHT)}

## Refused

| Reason | Types |
|---|---|
{rows(REFUSED)}

## Not tried

transformers does not run these at the sizes that the script gives them:
{", ".join(names[NOT_SMALL][""])}.
"""


if __name__ == "__main__":
    PAGE.write_text(page())
