"""Ranks that the engine starts itself, and the table that they are cut by."""

import os
import subprocess
import sys

import psutil
import pytest
import torch

import sidecar
from sidecar.models.sharding import Sharding
from sidecar.protocol.parsing import parse_engine_config
from sidecar.weights.checkpoint.model_files import ModelFiles
from tests.ranks import free_port
from tests.tiny import GREEDY

KEY = "a secret of the tests"


def ranks_of(pid):
    children = psutil.Process(pid).children()
    return [each for each in children if "sidecar.tensor_parallel.rank_main" in each.cmdline()]


def check_rl_step(engine, tiny):
    tiny.assert_served_by(engine)
    trained = tiny.trained()
    with engine.handover(trained.model):
        pass
    trained.assert_served_by(engine)
    return trained


def test_an_engines_own_ranks_serve_and_a_lost_one_fails_every_call(start_on_cpu, tinies, capfd):
    tiny = tinies("qwen3-moe", tie_word_embeddings=True)
    engine = start_on_cpu(tiny, tp_size=2)
    (rank,) = ranks_of(os.getpid())
    assert "RuntimeWarning" not in capfd.readouterr().err
    trained = check_rl_step(engine, tiny)
    name = "model.layers.1.mlp.experts.down_proj"
    tensors = tiny.model.state_dict()
    with pytest.raises(sidecar.WeightUpdateError, match="NaN.*unchanged"):
        engine.update_weights_from_tensor(tensors | {name: tensors[name] * torch.nan})
    trained.assert_served_by(engine)
    trained.model.get_parameter(name).data[..., -1] += 1  # in the other rank's piece
    assert engine.verify_weights(trained.model) == [name]
    engine.update_weights_from_tensor(iter(tensors.items()))
    tiny.assert_served_by(engine)

    stream = engine.generate(None, GREEDY | {"max_new_tokens": 480}, [1], stream=True)
    next(stream)
    rank.kill()
    for call in (lambda: [*stream], lambda: check_rl_step(engine, tiny)):
        with pytest.raises(sidecar.EngineStateError, match="rank 1 was lost.*by signal 9"):
            call()
    assert not rank.is_running()


def test_two_nodes_serve_one_model_and_end_together(start_on_cpu, tiny, monkeypatch):
    monkeypatch.setenv("SIDECAR_DIST_KEY", KEY)
    address = f"127.0.0.1:{free_port()}"
    flags = f"--tp 2 --nnodes 2 --node-rank 1 --dist-init-addr {address} --device cpu".split()
    with subprocess.Popen(
        [sys.executable, "-m", "sidecar", "serve", "--model", "x", *flags]
    ) as node:
        try:
            engine = start_on_cpu(tiny, tp_size=2, nnodes=2, dist_init_addr=address)
            check_rl_step(engine, tiny)
            assert KEY not in str(engine.get_server_info())
            (rank,) = ranks_of(node.pid)
            engine.shutdown()
            assert node.wait(30) == 0 and not rank.is_running()
        finally:
            node.kill()


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize(
    "family",
    ["llama-biased", "qwen2-moe", "phi3", "gemma4", "deepseek3", "gpt-oss", "lfm2", "nemotron-h"],
)
def test_the_pieces_cover_each_tensor_and_a_fused_one_is_cut_as_its_parts(tinies, family, size):
    arguments = {"model_path": tinies(family).path, "json_model_override_args": {"vocab_size": 261}}
    spec = ModelFiles(parse_engine_config(arguments | {"skip_tokenizer_init": True})).spec
    shardings = [Sharding(spec.layout, rank, size) for rank in range(size)]
    for parameter in spec.layout.parameters:
        whole = torch.arange(torch.Size(parameter.shape).numel()).view(parameter.shape)
        pieces = [each.shard(parameter.name, whole) for each in shardings]
        assert {piece.shape for piece in pieces} == {shardings[0].own.shapes[parameter.name]}
        assert torch.stack(pieces).unique().numel() == whole.numel()
        rows = whole.flatten(0, 1) if parameter.num_experts else whole
        parts = rows.split([shape[0] for shape in parameter.parts.values()])
        for sharding, piece in zip(shardings, pieces, strict=True):
            by_parts = torch.cat([*map(sharding.shard, parameter.parts, parts)])
            assert torch.equal(piece.flatten(), by_parts.flatten())


def test_a_width_that_does_not_divide_is_named(start_on_cpu, tinies):
    with pytest.raises(sidecar.ConfigError, match="does not divide the width 98 of .*gate_proj"):
        start_on_cpu(tinies("llama", intermediate_size=98), tp_size=4)
