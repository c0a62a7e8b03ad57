"""What asks for nothing is accepted. What asks for something, or is misspelt, is refused."""

from unittest import mock

import msgspec
import numpy as np
import pytest
import torch

import sidecar
from sidecar.cli.main import main
from sidecar.config import EngineConfig
from sidecar.protocol.idle import ANY, OneOf, asks_for_nothing
from sidecar.protocol.launch_arguments import IDLE_ARGUMENTS
from sidecar.protocol.parsing import parse_engine_config
from sidecar.server.options import parse_arguments
from tests.server.calls import call
from tests.tiny import GREEDY

BASE = {"model_path": "model", "random_seed": 1}
# What slime passes to each engine that it launches.
SLIMES = {
    "nccl_port": 15_001, "nnodes": 1, "node_rank": 0, "dist_init_addr": "127.0.0.1:15002",
    "gpu_id_step": 1, "tp_size": 1, "dp_size": 1, "pp_size": 1, "ep_size": 1,
    "skip_server_warmup": True, "enable_draft_weights_cpu_backup": True, "enable_metrics": True,
    "host": "127.0.0.1", "port": 15_000, "enable_dp_attention": False, "max_loras_per_batch": 8,
    "speculative_ngram_capacity": 10_000_000, "watchdog_timeout": 300, "page_size": None,
}  # fmt: skip


def config(**arguments):
    return parse_engine_config(BASE | arguments)


def served(*flags):
    with mock.patch("sidecar.server.run.serve") as serve:
        main(["serve", "--model", "model", "--random-seed=1", *flags])
    return serve.call_args.args[0]


@pytest.mark.parametrize(
    ("idle", "nothing", "something"),
    [
        (None, [None, [], {}, "", [None, None]], [0, False, "a", [0], {"a": 1}, torch.ones(3)]),
        (False, [False, np.False_, [False, None]], [True, 0, [False, True], np.zeros(2)]),
        (1, [1, 1.0, np.int64(1), None], [True, 2, "1", [[1]]]),
        (["text"], [["text"]], [["audio"], ["text", "audio"]]),
        (OneOf("fcfs", "lpm"), ["fcfs", "lpm"], ["random"]),
        (ANY, [0, "a", object()], []),
    ],
)
def test_what_asks_for_nothing(idle, nothing, something):
    assert [each for each in nothing if not asks_for_nothing(each, idle)] == []
    assert [each for each in something if asks_for_nothing(each, idle)] == []


def test_launch_arguments_that_ask_for_nothing_change_nothing():
    assert config(**SLIMES) == config() == parse_arguments(BASE | SLIMES)[0]
    assert config(**dict.fromkeys(IDLE_ARGUMENTS)) == config()


def test_no_argument_of_ours_is_dropped_at_a_value_that_would_matter():
    defaults = {each.name: each.default for each in msgspec.structs.fields(EngineConfig)}
    for name in defaults.keys() & IDLE_ARGUMENTS:
        assert IDLE_ARGUMENTS[name] == defaults[name]


def test_each_launch_argument_that_asks_for_something_is_refused_by_name():
    ours = (*EngineConfig.__struct_fields__, *EngineConfig.ALIASES)
    for name, idle in IDLE_ARGUMENTS.items():
        if idle is not ANY and name not in ours:
            with pytest.raises(sidecar.ConfigError, match=f"unsupported .*'{name}', unless it is"):
                config(**{name: "something"})


def test_a_misspelt_argument_is_refused_even_as_none():
    with pytest.raises(sidecar.ConfigError, match="'tp_sise'; did you mean 'tp_size'"):
        config(tp_sise=None)
    with pytest.raises(sidecar.ConfigError, match="'api_kei'; did you mean 'api_key'"):
        parse_arguments(BASE | {"api_kei": None})


def test_sglangs_default_counts_once_its_feature_is_on():
    assert config(enable_lora=True, max_device_loras=8).max_loras_per_batch == 8
    drafting = config(speculative_algorithm="NGRAM", speculative_ngram_capacity=10_000_000)
    assert drafting.speculative_ngram_capacity == 10_000_000
    with pytest.raises(sidecar.ConfigError, match="max_loras_per_batch needs enable_lora"):
        config(max_device_loras=4)


def test_sglangs_names_for_graphs():
    assert config(cuda_graph_max_bs_decode=4) == config(cuda_graph_max_bs=4)
    assert config(cuda_graph_backend_prefill="disabled").disable_prefill_cuda_graph
    assert config(disable_decode_cuda_graph=True, disable_cuda_graph=False).disable_cuda_graph
    with pytest.raises(sidecar.ConfigError, match="either cuda_graph_max_bs_decode or"):
        config(cuda_graph_max_bs_decode=4, cuda_graph_max_bs=8)


def test_bodies_and_sampling_parameters_follow_the_same_rule(serve_on_threads, tiny):
    server = serve_on_threads(tiny)
    params = GREEDY | {"stop_regex": [], "beam_width": 1, "top_k": 2**30}
    idle = {"priority": None, "return_sampling_mask": [False], "log_metrics": True}
    tiny.assert_greedy(server.generate(["a"], params, return_logprob=True, **idle)[0])
    body = {"text": "a", "sampling_params": params, "return_logprob": True, "model": None}
    tiny.assert_greedy(call(server, "/generate", body | idle).json())
    assert call(server, "/open_session", {"streaming": False, "rid": None}).status_code == 200
    for path, asking, field in [
        ("/generate", body | {"priority": 0}, "priority"),
        ("/generate", body | {"priorty": None}, "priorty"),
        ("/generate", body | {"sampling_params": {"beam_width": 2}}, "beam_width"),
        ("/open_session", {"streaming": True}, "streaming"),
        ("/v1/completions", {"prompt": "a", "return_hidden_states": True}, "return_hidden_states"),
    ]:
        assert call(server, path, asking).json()["error"]["param"] == field
    with pytest.raises(sidecar.RequestError, match="'log_metrics', unless it is true"):
        server.generate("a", log_metrics=False)
    assert server.open_session(8, streaming=False) and server.score("a", "b", [1], temperature=1)
    with pytest.raises(sidecar.RequestError, match="'dimensions', unless it is null"):
        server.encode("a", image_data=None, dimensions=4)


def test_flags_follow_the_same_rule(capsys):
    idle = (
        "--ep 1 --pp-size=1 --skip-server-warmup --offload-group-size -1 --no-enable-tf32-matmul "
        "--schedule-policy lpm --disaggregation-mode null --enable-cache-report --dp 1"
    )
    assert served(*idle.split(), "--cuda-graph-max-bs-decode", "4") == config(cuda_graph_max_bs=4)
    assert served("--no-enable-mixed-chunk") == config(enable_mixed_chunk=False)
    assert served("--tp", "4", "--dp", "2", "--enable-dp-attention").attn_dp_size == 2
    for flags in (["--ep-size", "2"], ["--ep-size"], ["--ep-size", "1", "2"]):
        with pytest.raises(SystemExit, match="unsupported argument 'ep_size', unless it is 1"):
            served(*flags)
    with pytest.raises(SystemExit, match="'enable_eplb', unless it is false"):
        served("--enable-eplb")
    with pytest.raises(SystemExit):
        served("--ep-size", "1", "--ep-sise", "1")
    assert "unsupported argument --ep-sise" in capsys.readouterr().err
