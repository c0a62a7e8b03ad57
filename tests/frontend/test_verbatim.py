"""A call may say that it means its padding, on each channel."""

import asyncio

import pytest
import torch
import transformers

import sidecar
from tests.server.threaded import ThreadedServer
from tests.tiny import EOS, GREEDY, make_tiny, save_byte_tokenizer

IDS = [EOS, EOS, 5]


@pytest.fixture(params=["engine", "client", "router"])
def connect(request, start_on_cpu):
    servers = []

    def start(path):
        if request.param == "engine":
            return start_on_cpu(path)
        servers.append(ThreadedServer(path, device="cpu", max_total_tokens=256))
        if request.param == "router":
            servers.append(sidecar.Router([servers[-1].url]))
        return servers[-1]

    yield start
    for each in reversed(servers):
        each.shutdown()


def test_a_language_model_reads_the_tokens_as_they_are(connect, tiny):
    engine, exact = connect(tiny.path), tiny.logits(IDS).log_softmax(1)
    with pytest.raises(sidecar.RequestError, match="verbatim"):
        engine.generate(None, GREEDY, [IDS])
    tiny.assert_greedy(engine.generate(None, GREEDY, [IDS], return_logprob=True, verbatim=True)[0])
    (logprobs,) = engine.logprobs([IDS], 2, verbatim=True)
    assert logprobs == pytest.approx([exact[1, 5].item()], abs=1e-4)
    (scores,) = engine.score(IDS[:2], [IDS[2:]], [7], verbatim=True).scores
    assert scores == pytest.approx([exact[2, 7].exp().item()], abs=1e-4)


def test_a_classifier_does_too(connect, tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    judge = make_tiny(tmp_path, "llama", kind, num_labels=1)
    save_byte_tokenizer(tmp_path)
    engine = connect(tmp_path)
    exact = pytest.approx(judge.model(torch.tensor([IDS])).logits[0].tolist(), abs=1e-4)
    assert engine.reward(input_ids=[IDS], verbatim=True) == exact
    assert engine.encode(input_ids=IDS, verbatim=True)["embedding"] == exact
    assert asyncio.run(engine.async_encode(input_ids=IDS, verbatim=True))["embedding"] == exact
