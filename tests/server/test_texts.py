"""Tokenizing, detokenizing and reranking, held to transformers."""

import pytest
import torch
import transformers

from sidecar.text.length_check import MAX_WHOLE_CHARACTERS
from tests.server.calls import call
from tests.server.threaded import ThreadedServer
from tests.tiny import BOS, SMALL, VOCAB, make_tiny, save_byte_tokenizer

pytestmark = pytest.mark.xdist_group("native_texts")

TEXTS = ["Grüße, 世界", "", "longer than the context " * 4]
DOCUMENTS = ["rain", "a cat on a mat", "sun", "the dog"]


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    kind, path = transformers.AutoModelForSequenceClassification, tmp_path_factory.mktemp("judge")
    save_byte_tokenizer(path, adds_bos=True)
    return make_tiny(path, "llama", kind, num_labels=1)


@pytest.fixture(scope="module")
def tokenizer(judge):
    return transformers.AutoTokenizer.from_pretrained(judge.path)


@pytest.fixture(scope="module")
def server(judge):
    with ThreadedServer(judge.path, **SMALL, context_length=64, max_batch_size=8) as server:
        yield server


@pytest.mark.parametrize("prefix", ["", "/v1"])
@pytest.mark.parametrize("special", [True, False])
def test_there_and_back(server, tokenizer, prefix, special):
    ids = tokenizer(TEXTS, add_special_tokens=special).input_ids
    assert (BOS in ids[0]) == special
    for texts, rows, count in [(TEXTS, ids, [*map(len, ids)]), (TEXTS[0], ids[0], len(ids[0]))]:
        body = {"model": "default", "prompt": texts, "add_special_tokens": special}
        reply = call(server, f"{prefix}/tokenize", body).json()
        assert reply == {"tokens": rows, "count": count, "max_model_len": 64}
        assert call(server, f"{prefix}/detokenize", {"tokens": rows}).json() == {"text": texts}
    kept = call(server, "/detokenize", {"tokens": ids[0], "skip_special_tokens": False})
    assert kept.json()["text"] == tokenizer.decode(ids[0])


def test_rerank(server, judge, tokenizer):
    with torch.no_grad():
        pairs = [tokenizer("a cat", each, return_tensors="pt").input_ids for each in DOCUMENTS]
        scores = torch.cat([judge.model(each).logits[0] for each in pairs])
    order, body = (
        scores.argsort(descending=True).tolist(),
        {"query": "a cat", "documents": DOCUMENTS},
    )
    assert order != sorted(order)
    results = call(server, "/v1/rerank", body | {"model": "unknown", "rid": None}).json()
    assert [(each["index"], each["document"]) for each in results] == [
        (index, DOCUMENTS[index]) for index in order
    ]
    assert [each["score"] for each in results] == pytest.approx(scores[order].tolist(), abs=1e-4)
    best = call(server, "/v1/rerank", body | {"top_n": 2, "return_documents": False}).json()
    assert [(each["index"], "document" in each) for each in best] == [(i, False) for i in order[:2]]


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": 5}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": []}, "prompt"),
        ("/tokenize", {"prompt": "a", "reasoning_effort": "low"}, "reasoning_effort"),
        ("/tokenize", {"messages": [{"content": "a"}]}, "messages"),
        ("/tokenize", {"prompt": ["a"] * 9}, "prompt"),
        ("/tokenize", {"prompt": "a" * (MAX_WHOLE_CHARACTERS + 1)}, "prompt"),
        ("/tokenize", {"prompt": "a", "add_specials": True}, "add_specials"),
        ("/detokenize", {}, "tokens"),
        ("/detokenize", {"tokens": "a"}, "tokens"),
        ("/detokenize", {"tokens": [1, -1]}, "tokens"),
        ("/detokenize", {"tokens": [[1], [VOCAB]]}, "tokens"),
        ("/detokenize", {"tokens": [[1], 2]}, "tokens"),
        ("/v1/rerank", {"documents": ["a"]}, "query"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents"),
        ("/v1/rerank", {"query": "a", "documents": ["b"] * 9}, "documents"),
        ("/v1/rerank", {"query": "a", "documents": ["b" * 64]}, "documents"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "top_n": 0}, "top_n"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "instruct": "Rank"}, "instruct"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals_name_the_field(server, path, body, field):
    response = call(server, path, body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)
