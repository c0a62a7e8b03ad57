"""GGUF files, written here as llama.cpp's converter would write the tiny models."""

import math
import sys

import pytest
import tokenizers
import torch
import transformers

import sidecar
from sidecar.weights.checkpoint.reader import Checkpoint
from tests.server.threaded import ThreadedServer
from tests.tiny import BOS, EOS, GREEDY, LLAMA3_ROPE, TOOL, VOCAB, Tiny, make_tiny

gguf = pytest.importorskip("gguf")
pytest.importorskip("transformers.integrations.gguf")

Q8_0 = gguf.GGMLQuantizationType.Q8_0
THINK, HI = 259, 260
TOKENS = [
    *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()),
    *["<s>", "</s>", "<tool>", "<think>", "hi", "<|endoftext|>", "<|im_start|>", "<|im_end|>"],
]
PIECES = ["<unk>", "<s>", "</s>", "▁", "h", "i", "hi", "▁hi", *(f"<0x{i:02X}>" for i in range(256))]
SENTENCEPIECE = {
    "tokenizer.ggml.model": "llama", "tokenizer.ggml.pre": "default",
    "tokenizer.ggml.tokens": PIECES, "tokenizer.ggml.scores": [-1.0 * i for i in range(VOCAB)],
    "tokenizer.ggml.token_type": [2, 3, 3, *[1] * 5, *[6] * 256], "tokenizer.ggml.merges": None,
    "tokenizer.ggml.bos_token_id": 1, "tokenizer.ggml.eos_token_id": 2,
    "tokenizer.ggml.unknown_token_id": 0,
}  # fmt: skip


def metadata_of(config, family):
    shape = {
        "context_length": config.max_position_embeddings, "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size, "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim, "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
    }  # fmt: skip
    vocabulary = {  # transformers 5.17 misreads a list of one merge
        "model": "gpt2", "pre": "gpt-2" if family == "llama" else "qwen2", "tokens": TOKENS,
        "token_type": [*[1] * 256, 3, 3, 3, 4, 1, 3, 3, 3], "merges": ["h i"] * 2,
        "bos_token_id": BOS, "eos_token_id": EOS,
    }  # fmt: skip
    return {f"{family}.{key}": value for key, value in shape.items()} | {
        f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()
    }


def write(file, model, changes=(), more_tensors=(), quantization=None, family=None):
    """A change to None leaves the key or the tensor out."""
    config = model.config
    family = family or config.model_type
    writer = gguf.GGUFWriter(file, family)
    for key, value in (metadata_of(config, family) | dict(changes)).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], 2)
    tensors = {}
    for name, tensor in model.named_parameters():
        if family == "llama" and ("q_proj" in name or "k_proj" in name):  # rotated in pairs
            tensor = (
                tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        tensors[table.get_name(name, (".weight", ".bias"))] = tensor
    for name, tensor in (tensors | dict(more_tensors)).items():
        if tensor is not None:
            kind = quantization if tensor.ndim == 2 else None
            values = tensor.detach().numpy()
            writer.add_tensor(name, gguf.quantize(values, kind) if kind else values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture
def qwen2(tinies):
    return tinies("qwen2", use_sliding_window=False)


@pytest.mark.parametrize("family", ["llama", "llama-biased", "qwen3", "qwen3-tied"])
def test_a_file_computes_as_the_model_that_it_was_made_of(start, tinies, file, family):
    tiny = tinies(family)
    engine = start(write(file, tiny.model), load_format="gguf")
    tiny.assert_served_by(engine)
    assert engine.verify_weights(tiny.model) == []  # which also compares the configs


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_quantized_weights_are_those_that_transformers_loads(
    start_on_cpu, tiny, qwen2, file, family
):
    original = (tiny if family == "llama" else qwen2).model
    write(file, original, quantization=Q8_0)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name)
    seed = torch.get_rng_state()
    engine, halved = start_on_cpu(file), start_on_cpu(file, trainer_dtype="bfloat16")
    assert torch.equal(torch.get_rng_state(), seed) and torch.get_default_dtype() == torch.float32
    Tiny(loaded, None).assert_served_by(engine)
    loaded.config.rms_norm_eps = original.config.rms_norm_eps  # transformers leaves it rounded
    assert engine.verify_weights(loaded) == halved.verify_weights(loaded) == []
    assert "lm_head.weight" in engine.verify_weights(original)
    halved = start_on_cpu(file, dtype="bfloat16")
    halved.update_weights_from_disk(file)
    assert halved.verify_weights(loaded) == []


def test_llama3s_rope_is_recovered_from_its_factors(start_on_cpu, tmp_path, file):
    rope = LLAMA3_ROPE | {"rope_theta": 5e5, "original_max_position_embeddings": 8192}
    tiny = make_tiny(tmp_path, "llama", rope_parameters=rope, max_position_embeddings=16384)
    turns = 8192 / (2 * math.pi) * 5e5 ** -(torch.arange(8) / 8)
    kept = ((turns - 1) / 3).clamp(0, 1)
    factors = {"rope_freqs.weight": 1 / ((1 - kept) / 8 + kept)}
    engine = start_on_cpu(write(file, tiny.model, more_tensors=factors), context_length=512)
    tiny.assert_served_by(engine)
    assert engine.verify_weights(tiny.model) == []


def test_the_tokenizer_and_the_stops_are_the_files(start_on_cpu, tiny, qwen2, file):
    for model in (tiny.model, qwen2.model):
        changes = {"tokenizer.ggml.eot_token_id": TOOL, "tokenizer.ggml.add_bos_token": True}
        engine = start_on_cpu(write(file, model, changes))
        assert engine.generate("hi<think><tool>", GREEDY)["prompt_ids"] == [BOS, HI, THINK, TOOL]
        for token, length, text in [
            (EOS, 1, ""),
            (TOOL, 1, ""),
            (BOS, 2, ""),
            (THINK, 2, "<think>"),
        ]:
            reply = engine.generate("hi", {"max_new_tokens": 2, "logit_bias": {token: 100}})
            assert (reply["output_ids"], reply["text"]) == ([token] * length, text * length)


@pytest.mark.parametrize(
    ("texts", "keys", "stops"),
    [  # the stops are those that llama.cpp's `llama-tokenize` prints for these files
        (["<|eot_id|>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"], {}, [257, 260, 261, 263]),
        (
            ["<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<|end|>"],
            {},
            [257, 260, 261, 262, 263],
        ),
        (["<|fim_pad|>", "a1", "a2", "a3"], {"fim_pad_token_id": 262}, [257, 262]),
        (["<|return|>", "<|call|>", "<|end|>", "a3"], {}, [257, 260, 261]),
    ],
)
def test_samples_stop_where_llama_cpps_do(start_on_cpu, tiny, file, texts, keys, stops):
    changes = {
        f"tokenizer.ggml.{k}": v for k, v in (keys | {"tokens": TOKENS[:HI] + texts}).items()
    }
    engine = start_on_cpu(write(file, tiny.model, changes), skip_tokenizer_init=True)
    params = [{"max_new_tokens": 2, "logit_bias": {token: 100}} for token in range(BOS, VOCAB)]
    replies = engine.generate(None, params, [[5]] * len(params))
    assert [each["output_ids"][0] for each in replies if len(each["output_ids"]) == 1] == stops


def test_a_sentencepiece_vocabulary(start_on_cpu, tiny, file):
    engine = start_on_cpu(write(file, tiny.model, SENTENCEPIECE))
    reply = engine.generate("hi hi!", {"max_new_tokens": 2, "logit_bias": {2: 100}})
    assert (reply["prompt_ids"], reply["output_ids"]) == ([1, 7, 7, 8 + ord("!")], [2])


def test_llama3s_vocabulary_is_split_its_own_way_or_refused(start_on_cpu, tiny, file):
    tokens = [*TOKENS[:THINK], "Ġh", *TOKENS[HI:]]  # no merge leads to "hi"
    changes = {"pre": "llama-bpe", "merges": ["Ġ h"] * 2, "tokens": tokens}
    write(file, tiny.model, {f"tokenizer.ggml.{key}": value for key, value in changes.items()})
    if hasattr(transformers.integrations.gguf, "convert_gguf_tokenizer"):
        assert start_on_cpu(file).generate("hi", GREEDY)["prompt_ids"] == [BOS, HI]
    else:
        with pytest.raises(sidecar.ConfigError, match="pre='llama-bpe'"):
            start_on_cpu(file)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tokenizer.ggml.pre": "smollm"}, "pre='smollm'"),
        ({"tokenizer.ggml.model": "none"}, "model='none'"),
        ({"tokenizer.ggml.add_bos_token": "false"}, "add_bos_token is 'false'"),
        (SENTENCEPIECE | {"tokenizer.ggml.add_space_prefix": False}, "add_space_prefix"),
    ],
)
def test_a_tokenizer_that_would_be_another_is_refused(start_on_cpu, tiny, file, changes, cause):
    with pytest.raises(sidecar.ConfigError, match=f"{cause}.*Pass tokenizer_path"):
        start_on_cpu(write(file, tiny.model, changes))


def test_other_arguments_keep_their_meaning(start_on_cpu, tiny, file):
    write(file, tiny.model, {"tokenizer.ggml.pre": "smollm", "llama.rope.freq_base": 50.0})
    overrides = {"json_model_override_args": {"rope_theta": 10_000.0}}
    engine = start_on_cpu(file, tokenizer_path=tiny.path, **overrides)
    tiny.assert_served_by(engine)
    assert len(engine.generate("hi", GREEDY)["prompt_ids"]) == 2
    engine = start_on_cpu(file, skip_tokenizer_init=True, load_format="dummy", **overrides)
    assert engine.verify_weights(tiny.model) == list(tiny.model.state_dict())


def test_updates_from_a_file_behind_a_server(tiny, file, tmp_path):
    trained, small = tiny.trained(), {"device": "cpu", "max_total_tokens": 4096}
    with ThreadedServer(write(file, tiny.model), **small) as server:
        tiny.assert_served_by(server)
        assert server.get_tokenizer()("hi<think>")["input_ids"] == [HI, THINK]
        server.update_weights_from_disk(write(tmp_path / "blob", trained.model), "gguf")
        trained.assert_served_by(server)
        server.update_weights_from_model(tiny.model)
        tiny.assert_served_by(server)


def test_an_update_from_a_file_is_whole_or_nothing(cpu_engine, tiny, file):
    trained = tiny.trained()
    whole = write(file, trained.model).read_bytes()
    for spoil, cause in [
        (lambda: file.write_bytes(whole[:-100]), "cut short"),
        (lambda: write(file, trained.model, {"llama.rope.freq_base": 50.0}), "rope_parameters"),
        (lambda: write(file, trained.model, (), {"blk.1.ffn_up.weight": None}), "1.mlp.up_proj"),
    ]:
        spoil()
        with pytest.raises(sidecar.WeightUpdateError, match=f"{cause}.*unchanged"):
            cpu_engine.update_weights_from_disk(file)
    with pytest.raises(sidecar.WeightUpdateError, match="no GGUF file.*unchanged"):
        cpu_engine.update_weights_from_disk(tiny.path, "gguf")
    assert cpu_engine.verify_weights(tiny.model) == []
    file.write_bytes(whole)
    cpu_engine.update_weights_from_disk(file)
    trained.assert_served_by(cpu_engine)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"family": "gemma2"}, "architecture 'gemma2'"),
        ({"changes": {"split.count": 2}}, "split model"),
        ({"changes": {"llama.attention.layer_norm_rms_epsilon": None}}, "lacks llama.attention"),
        ({"changes": {"llama.expert_count": 8}}, "llama.expert_count=8"),
        ({"changes": {"llama.attention.sliding_window": 24}}, "sliding_window=24"),
        ({"changes": {"llama.rope.dimension_count": 8}}, "rope.dimension_count is 8"),
        ({"changes": {"llama.rope.scaling.factor": 2.0}}, "rope.scaling.factor=2"),
        ({"changes": {"llama.rope.scaling.type": "longrope"}}, "longrope"),
        ({"more_tensors": {"rope_freqs.weight": torch.arange(1.0, 9)}}, "rope_freqs.weight"),
        ({"more_tensors": {"output.bias": torch.ones(VOCAB)}}, "no place for its output.bias"),
        ({"more_tensors": {"output_norm.weight": torch.ones(64, dtype=torch.int32)}}, "I32"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(start_on_cpu, tiny, file, options, cause):
    with pytest.raises(sidecar.ConfigError, match=cause):
        start_on_cpu(write(file, tiny.model, **options))


def test_a_scaled_rope_reaches_the_config(tiny, file):
    scaling = {"type": "yarn", "factor": 4.0, "original_context_length": 128}
    write(file, tiny.model, {f"llama.rope.scaling.{key}": value for key, value in scaling.items()})
    assert Checkpoint(file).config["rope_parameters"] == {
        "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128,
    }  # fmt: skip


def test_files_that_cannot_be_read(start_on_cpu, tiny, file, monkeypatch):
    for path, load_format in [(file, "auto"), (tiny.path, "gguf")]:
        with pytest.raises(sidecar.ConfigError, match="no GGUF file"):
            start_on_cpu(path, load_format=load_format)
    whole = write(file, tiny.model).read_bytes()
    cut = [(whole[:length], "cut short") for length in (10, 2000, 6000, -1)]
    for content, cause in [(b"", "neither a GGUF"), (b"<html>", "neither a GGUF"), *cut]:
        file.write_bytes(content)
        with pytest.raises(sidecar.ConfigError, match=cause):
            start_on_cpu(file)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(sidecar.ConfigError, match=r"gguf must be installed.*\[gguf\]"):
        start_on_cpu(file)
