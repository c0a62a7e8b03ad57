"""`Engine(model)`, held to the forward pass of the module that it was given."""

import copy
import gc
import os
import threading

import peft
import pytest
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import sidecar
from tests.integrations.sharded import start_deepspeed
from tests.tiny import GREEDY, SMALL, Tiny, make_tiny, random_prompt, with_adapter
from tests.tiny_vision import FIRST, make_tiny_vision


def load(tiny, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny.path, **options)


def test_it_has_the_live_config_weights_and_tokenizer(tinies):
    tiny = tinies("qwen3-tied")
    model = Tiny(load(tiny, rms_norm_eps=0.1), tiny.path).trained().model
    model.resize_token_embeddings(272, mean_resizing=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.path)
    tokenizer.add_tokens(["<think>"])
    model.generation_config.eos_token_id = [7, 270]
    with sidecar.Engine(model, tokenizer=tokenizer, **SMALL) as engine:
        Tiny(model, None).assert_served_by(engine)
        reply = engine.generate("<think>", {"logit_bias": {270: 100}})
        assert (reply["prompt_ids"], reply["output_ids"]) == ([259], [270])


def test_the_config_changes_neither_the_tokenizer_nor_whose_code_it_is(tinies):
    model = load(tinies("qwen2"))
    model.config.auto_map = {"AutoModelForCausalLM": "modeling.TheirModel"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tinies("llama").path)
    text = "e\u0301"  # Qwen2's own class would make one character of it
    with sidecar.Engine(model, tokenizer=tokenizer, **SMALL) as engine:
        assert engine.generate(text, GREEDY)["prompt_ids"] == tokenizer.encode(text)


def test_an_adapter_on_a_tied_head_and_the_tokenizer_from_disk(tinies):
    tiny = tinies("qwen3-tied")
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["lm_head"])
    with pytest.warns(UserWarning, match="tie_word_embeddings"):
        model = with_adapter(load(tiny), config)
    with sidecar.Engine(model, **SMALL) as engine:
        Tiny(model, None).assert_served_by(engine)
        assert engine.generate("ab", GREEDY)["prompt_ids"] == [64, 65]


def test_a_classifier_and_a_vision_model(tmp_path, start_on_cpu):
    judge = make_tiny(tmp_path / "judge", "llama", transformers.AutoModelForSequenceClassification)
    with sidecar.Engine(judge.model, skip_tokenizer_init=True, **SMALL) as engine:
        score = engine.reward(input_ids=random_prompt(9), label=1)
        assert score == pytest.approx(judge.logits(random_prompt(9))[1].item(), abs=1e-4)
    path = make_tiny_vision(tmp_path / "vision", "llava").path
    model = transformers.AutoModelForImageTextToText.from_pretrained(path)
    ids = [1, model.config.image_token_id, 2]
    with sidecar.Engine(model, **SMALL) as engine:
        ours, theirs = (
            each.generate(None, GREEDY, ids, image_data=FIRST)["output_ids"]
            for each in (engine, start_on_cpu(path))
        )
    assert ours == theirs


def test_the_precision_is_the_modules(tiny):
    def dtype_of(model, **arguments):
        with sidecar.Engine(model, **SMALL | arguments) as engine:
            assert engine.verify_weights(model) == []
            return engine.get_server_info()["dtype"]

    assert dtype_of(load(tiny)) == "float32"
    assert dtype_of(load(tiny, dtype=torch.float16)) == "float16"
    assert dtype_of(load(tiny), trainer_dtype="autocast") == "bfloat16"
    assert dtype_of(load(tiny), dtype="float16") == "float16"
    with torch.autocast("cpu", torch.bfloat16):
        assert dtype_of(load(tiny)) == "bfloat16"


def test_what_cannot_start_says_why_and_leaves_no_engine(tiny):
    before, broken = {*threading.enumerate()}, load(tiny)
    broken.lm_head.weight.data[0, 0] = torch.nan
    for model, arguments, cause in [
        (tiny.model, {}, "Pass tokenizer"),
        (tiny.model, {"tokenizer": "a name"}, "one of transformers'"),
        (tiny.model, {"tokenizer": 1, "tokenizer_path": "x"}, "does not go with tokenizer_path"),
        (tiny.model, {"revision": "main"}, "no revision"),
        (tiny.model.model, {}, "neither generates nor classifies"),
        (torch.nn.ModuleList([tiny.model, broken]), {}, "holds 2 models"),
        (tiny.path, {"tokenizer": 1}, "goes with a module"),
        (broken, {}, "lm_head.weight"),
    ]:
        with pytest.raises(sidecar.SidecarError, match=cause):
            sidecar.Engine(model, **SMALL | arguments)
    assert not [each for each in {*threading.enumerate()} - before if each.name == "sidecar-core"]


def check_wrappers(tiny):
    """On the two ranks of `tests/training/test_ranks.py`, as ranks are slow to start."""

    def sharded(**options):
        model, mesh = copy.deepcopy(tiny.model), init_device_mesh("cpu", (2,))
        for each in (*model.model.layers, model):
            fully_shard(each, mesh=mesh, **options)
        return model

    def in_deepspeed(**config):
        model = copy.deepcopy(tiny.model)
        config |= {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
        optimizer = torch.optim.AdamW(model.parameters())
        return start_deepspeed().initialize(model=model, optimizer=optimizer, config=config)[0]

    replicated = DistributedDataParallel(copy.deepcopy(tiny.model))
    mixed = sharded(mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    for model in (replicated, sharded(), in_deepspeed(), mixed):
        with sidecar.Engine(model, tokenizer_path=tiny.path, **SMALL) as engine:
            if model is mixed:
                assert engine.get_server_info()["dtype"] == "bfloat16"
                assert engine.verify_weights(model) == []
            else:
                tiny.assert_served_by(engine)


def test_the_folders_that_its_info_names_last_as_long_as_it_does(tiny):
    with sidecar.Engine(load(tiny), **SMALL) as engine:
        info = engine.get_server_info()
        assert transformers.AutoConfig.from_pretrained(info["model_path"]).model_type == "llama"
        assert transformers.AutoTokenizer.from_pretrained(info["tokenizer_path"]).eos_token
    del engine
    gc.collect()
    assert not os.path.exists(info["model_path"])
