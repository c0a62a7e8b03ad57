"""What crosses between processes comes back as it was."""

import random
from array import array

import msgspec
import numpy as np
import pytest

from sidecar import errors
from sidecar.protocol.generate import EngineRequest, LogprobOptions
from sidecar.protocol.images import ProcessedImage, PromptImages
from sidecar.protocol.sampling_params import SamplingParams
from sidecar.protocol.wire import Outcome, Submit


def crossed(message):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=type(message))


def plain(value):
    return msgspec.to_builtins(value, enc_hook=lambda each: [repr(each), np.array(each).tolist()])


@pytest.mark.parametrize("seed", range(5))
def test_requests_keep_every_field_and_what_they_share(seed):
    rng = random.Random(seed)
    pixels = np.arange(24, dtype=np.float16).reshape(2, 3, 4).transpose(2, 0, 1)
    image = ProcessedImage("image", b"digest", 2, {"pixels": pixels})
    choices = {
        "rid": ["a", "b"],
        "prompt": [array("i", [1, 2, 3]), array("i", [1, 2, 3]), array("i", [2**31 - 1])],
        "params": [SamplingParams(), SamplingParams(logit_bias={3: -np.inf}, stop=("x",))],
        "noise_key": [0, 2**63 - 1],
        "logprobs": [None, LogprobOptions(0, 2, (5, 6), 0.5)],
        "stream": [False, True],
        "parent_rids": [(), ("call",)],
        "segments": [None, array("i", [0, 1])],
        "embeds": [None, np.eye(2, dtype=np.float32), np.eye(2, dtype=np.float32)],
        "processor": [None, "ban"],
        "adapter": [None, "policy"],
        "images": [None, PromptImages(((0, image),), np.ones((3, 2), np.int32))],
        "routes_start": [None, 0],
    }
    sent = [
        EngineRequest(**{name: rng.choice(values) for name, values in choices.items()})
        for _ in range(20)
    ]
    received = crossed(Submit.pack(1, sent)).unpack()
    assert plain(received) == plain(sent)
    for name in ("prompt", "params", "embeds", "images"):
        before, after = ([id(getattr(each, name)) for each in side] for side in (sent, received))
        assert [*map(after.index, after)] == [*map(before.index, before)]


def test_an_image_of_many_prompts_is_sent_once():
    image = ProcessedImage("image", b"digest", 1, {"pixels": np.zeros(10_000, np.float32)})
    requests = [
        EngineRequest(
            str(at),
            array("i", [at]),
            SamplingParams(),
            0,
            images=PromptImages(((at, image),), None),
        )
        for at in range(50)
    ]
    assert len(msgspec.msgpack.encode(Submit.pack(1, requests))) < 2 * 40_000


@pytest.mark.parametrize(
    "kind",
    [
        each
        for each in vars(errors).values()
        if isinstance(each, type) and issubclass(each, errors.SidecarError)
    ][1:],
)
def test_an_error_keeps_its_kind_and_its_fields(kind):
    sent = kind("it is wrong", "input_ids", 3, "Nothing changed.")
    with pytest.raises(kind, match="^prompt 3: it is wrong. Nothing changed.$") as caught:
        crossed(Outcome(1, error=errors.ErrorInfo.of(sent))).read()
    assert type(caught.value) is kind and vars(caught.value) == vars(sent)


def test_any_other_error_crosses_as_an_internal_one():
    with pytest.raises(errors.InternalError, match=r"^KeyError: 'a'$"):
        crossed(Outcome(1, error=errors.ErrorInfo.of(KeyError("a")))).read()
