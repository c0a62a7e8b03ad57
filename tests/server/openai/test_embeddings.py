"""The official client's embeddings, held to transformers."""

import openai
import pytest
import torch
import transformers

from tests.server.openai.calls import ASK, connect, finished, records, start_batch
from tests.server.threaded import ThreadedServer
from tests.tiny import SMALL

pytestmark = [pytest.mark.network, pytest.mark.xdist_group("openai_embeddings")]

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A cat sits on the mat.", "Rain"]


@pytest.fixture(scope="module")
def client():
    with ThreadedServer(MINILM, **SMALL) as server, connect(server) as client:
        yield client


@pytest.fixture(scope="module")
def ids():
    return transformers.AutoTokenizer.from_pretrained(MINILM)(TEXTS).input_ids


@pytest.fixture(scope="module")
def means(ids):
    model = transformers.AutoModel.from_pretrained(MINILM)
    with torch.no_grad():
        return torch.cat([model(torch.tensor([row])).last_hidden_state.mean(1) for row in ids])


def assert_close(vectors, means):
    expected = torch.nn.functional.normalize(means)
    torch.testing.assert_close(torch.tensor(vectors), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("arguments", [{}, {"encoding_format": "float"}, {"dimensions": 24}])
def test_texts_and_ids(client, ids, means, arguments):
    for given, count in [(TEXTS, 2), (TEXTS[0], 1), (ids, 2), (ids[0], 1)]:
        reply = client.embeddings.create(model="default", input=given, **arguments)
        assert [each.index for each in reply.data] == [*range(count)]
        vectors = [each.embedding for each in reply.data]
        assert_close(vectors, means[:count, : arguments.get("dimensions")])
        assert reply.usage.prompt_tokens == sum(map(len, ids[:count]))


def test_a_batch(client, means):
    batch = start_batch(client, "/v1/embeddings", [{"input": text} for text in TEXTS])
    lines = records(client, finished(client, batch).output_file_id)
    assert_close([lines[i]["response"]["body"]["data"][0]["embedding"] for i in (0, 1)], means)


@pytest.mark.parametrize(
    "field, value",
    [
        ("dimensions", 385), ("dimensions", 0), ("encoding_format", "hex"), ("input", []),
        ("input", [["a", "pair"]]), ("input", [10**6]), ("input", "word " * 600),
    ],
    ids=lambda value: str(value)[:20],
)  # fmt: skip
def test_refusals_name_the_field(client, field, value):
    with pytest.raises(openai.BadRequestError) as caught:
        client.embeddings.create(**{"model": "default", "input": "text", field: value})
    assert caught.value.param == field


def test_an_embedding_model_does_not_chat(client):
    with pytest.raises(openai.BadRequestError, match="needs a language model"):
        client.chat.completions.create(model="default", messages=ASK)
