"""What CUDA graphs would replay, without a GPU. A stand-in keeps what a capture keeps: the kernels'
plan, and views of the one input buffer.
"""

import dataclasses

import pytest
import torch

from sidecar.kernels import chip
from sidecar.kv_cache.page_pool import pages_for
from sidecar.runner import runner
from sidecar.runner.graphs import Graphs
from sidecar.runner.resolve import resolve
from sidecar.runner.transfer import pack, packed_size, unpack
from tests.eagle_head import Head
from tests.internals import core_of
from tests.speculative.drafters import eagle, recorded_drafts, total, with_oracle
from tests.tiny import GREEDY, random_prompt

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off")


class StandIn(Graphs):
    largest = 0  # of the inputs at capture

    def __init__(self, sizes, input_size, region):
        self.sizes, self._graphs, self.replayed = sizes, {}, set()
        self._inputs = torch.zeros(input_size, dtype=torch.int32)

    def capture(self, kind, size, arrays, step, max_bytes):
        self.largest = max(self.largest, packed_size(arrays))
        views = self.load(arrays)
        # A kernel gets only the last array's address, and reads on past its captured size.
        views["page_table"] = self._inputs[views["page_table"].storage_offset() :]
        self._graphs[kind, size] = step, views

    def load(self, arrays):
        pack(arrays, self._inputs)
        return unpack(self._inputs, arrays)

    def launch(self, kind, size):
        step, views = self._graphs[kind, size]
        step(views)
        self.replayed.add(kind)


def use_stand_in(monkeypatch, rows=8):
    monkeypatch.setattr("sidecar.speculative.head_drafter._WARM_UP_TOKENS", (2,))
    monkeypatch.setattr(runner, "Graphs", StandIn)
    monkeypatch.setattr("sidecar.speculative.head_drafter.Graphs", StandIn)
    monkeypatch.setattr(
        "sidecar.tensor_parallel.leader.resolve",
        lambda *given: dataclasses.replace(resolve(*given), max_graph_rows=rows),
    )


def test_replayed_steps_find_the_pages_of_window_layers(start_on_cpu, tinies, monkeypatch):
    tiny = tinies("gemma3", num_key_value_heads=1, num_attention_heads=2, sliding_window=10)
    use_stand_in(monkeypatch)
    engine = start_on_cpu(tiny, attention_backend="triton")
    params = GREEDY | {"max_new_tokens": 3, "n": 3}
    for reply in engine.generate(None, params, random_prompt(15), return_logprob=True):
        tiny.assert_greedy(reply)
    graphs = core_of(engine).call(lambda core: core.executor.runner.graphs)
    assert graphs.replayed == {"prefill", "decode"}


@pytest.mark.parametrize("is_exact", [False, True], ids=["default", "deterministic"])
def test_replayed_steps_match_transformers(start_on_cpu, tinies, tmp_path, monkeypatch, is_exact):
    tiny = tinies("llama", num_hidden_layers=1, num_key_value_heads=1)
    call = (None, GREEDY | {"max_new_tokens": 6}, [random_prompt(14), [3]])
    expected = start_on_cpu(tiny).generate(*call, rid="same")
    use_stand_in(monkeypatch)
    folder = str((head := Head(tiny.model)).save(tmp_path))
    arguments = eagle(folder, enable_deterministic_inference=is_exact, speculative_num_steps=2)
    drafts = recorded_drafts(engine := start_on_cpu(tiny, **arguments, attention_backend="triton"))
    with_oracle(engine, expected)
    replies = engine.generate(*call, rid="same", return_logprob=True)
    for reply in replies:
        tiny.assert_greedy(reply)
    own = core_of(engine).call(lambda core: core.executor.runner)
    assert own.graphs.replayed == {"prefill", "decode"} and own.drafter.graphs.replayed
    for request, first, draft in drafts:
        assert draft == head.greedy_draft(tiny.model, request.tokens[:first], len(draft))
    assert total(replies, "spec_num_correct_drafts")


def test_the_inputs_of_every_size_fit_beside_the_longest_page_table(
    start_on_cpu, tinies, monkeypatch
):
    """On a large GPU, a step of 128 rows is cut into more pieces than one of 144."""
    tiny, host = (
        tinies("llama", num_hidden_layers=1, num_key_value_heads=1),
        chip.of(torch.device("cpu")),
    )
    monkeypatch.setattr(chip, "of", lambda device: host._replace(multiprocessors=132))
    use_stand_in(monkeypatch, rows=144)
    engine = start_on_cpu(
        tiny, attention_backend="triton", speculative_algorithm="EAGLE", speculative_num_steps=1,
        max_running_requests=144, context_length=64, disable_prefill_cuda_graph=True,
    )  # fmt: skip
    own = core_of(engine).call(lambda core: core.executor.runner)
    for graphs in (own.graphs, own.drafter.graphs):
        assert len(graphs._inputs) >= graphs.largest + 144 * pages_for(64)
