"""Published classifiers and embedding models, against their own libraries."""

import pytest
import torch
import transformers

import sidecar

pytestmark = pytest.mark.network

TEXTS = [
    "A warm and very funny film.",
    "Dull.",
    "The plot wanders, the jokes fall flat, and the ending comes an hour too late. " * 6,
    "Ça m'a plu. 雪",
]
TOO_LONG = "It goes on, and on. " * 120


@pytest.mark.parametrize(
    ("name", "label", "inputs"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "POSITIVE", lambda t: t),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", None, lambda text: ("Is the film good?", text)),
    ],
    ids=["sst-2", "ms-marco"],
)
def test_rewards_equal_the_logits_of_transformers(start_on_cpu, name, label, inputs):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [inputs(text) for text in [*TEXTS, TOO_LONG]]
    with torch.no_grad():
        logits = model(
            **tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        ).logits
    engine = start_on_cpu(name, allow_auto_truncate=True)
    with pytest.warns(UserWarning, match="cut to its first 512"):
        assert engine.reward(texts, label=label) == pytest.approx(logits[:, -1].tolist(), abs=1e-4)
    assert engine.verify_weights(model) == []
    if label is None:
        scores = engine.score(texts[0][0], TEXTS).scores
        assert [row[0] for row in scores] == pytest.approx(logits[:-1, 0].tolist(), abs=1e-4)
        with pytest.raises(sidecar.RequestError, match="no token types"):
            engine.reward(input_ids=tokenizer(*texts[0])["input_ids"])


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_embeddings_equal_those_of_sentence_transformers(start_on_cpu, name):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, device="cpu")
    engine = start_on_cpu(name, allow_auto_truncate=True)
    with pytest.warns(UserWarning, match=f"cut to its first {model.max_seq_length}"):
        replies = engine.encode([*TEXTS, TOO_LONG])
    for reply, expected in zip(replies, model.encode([*TEXTS, TOO_LONG]), strict=True):
        assert reply["embedding"] == pytest.approx(expected.tolist(), abs=1e-5)
    assert engine.verify_weights(model) == []
    model.append(torch.nn.Linear(384, 8))
    with pytest.raises(sidecar.WeightUpdateError, match="no place for the model's 3.weight"):
        engine.update_weights_from_model(model)
    with pytest.raises(sidecar.RequestError, match="allow_auto_truncate"):
        start_on_cpu(name).encode(TOO_LONG)
