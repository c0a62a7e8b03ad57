"""The reader of `serialized_named_tensors` gives data, or a refusal, whatever it is fed."""

import pickle
import random
from contextlib import suppress

import msgspec
import pytest
import torch

from sidecar import WeightUpdateError
from sidecar.weights.transfer.serialized import read_serialized
from tests.server.senders import Shared, as_text, dumps, slimes_bucket, verls_list

CPU = torch.device("cpu")
NAMED = [
    ("a.weight", torch.nn.Parameter(torch.zeros(300, 4))),
    ("b.é", torch.zeros(5, 6, dtype=torch.bfloat16)[1:].T),
]


@pytest.mark.parametrize("protocol", [3, 4, 5])
@pytest.mark.parametrize("uuid", [None, "0123-ab"])
def test_it_reads_what_slime_and_verl_send(protocol, uuid):
    plain = {name: Shared(tensor, uuid) for name, tensor in NAMED}
    for pickled in (
        verls_list(NAMED, uuid, protocol),
        dumps(plain, protocol),
        dumps([*plain.items()]),
    ):
        payload = read_serialized(as_text(pickled), is_bucket=False)
        assert [name for name, _ in payload.handles] == ["a.weight", "b.é"]
        assert msgspec.structs.astuple(payload.handles[1][1]) == (
            [6, 4], [1, 6], 6, "torch.bfloat16", uuid or 0, b"m" * 66, 60, 512, b"/torch_0_0_0", 3,
            b"e" * 64, True,
        )  # fmt: skip
    payload = read_serialized(as_text(slimes_bucket(NAMED, uuid, protocol)), is_bucket=True)
    assert [msgspec.structs.astuple(entry) for entry in payload.bucket] == [
        ("a.weight", [300, 4], "torch.float32", 0, 4800),
        ("b.é", [6, 4], "torch.bfloat16", 4800, 4848),
    ]
    assert payload.handles[0][1].shape == [4848]


def doubling(depth):
    """A few hundred bytes that stand for 2 ** depth leaves."""
    nest = ("leaf",)
    for _ in range(depth):
        nest = (nest, nest)
    return nest


@pytest.mark.parametrize(
    ("pickled", "cause"),
    [
        (pickle.dumps({"a": torch.zeros(2)}), "send CPU tensors as safetensors"),
        (pickle.dumps([("a", print)]), "names 'builtins.print'"),
        (pickle.dumps([("a", 1.5)]), "opcode BINFLOAT"),
        (pickle.dumps([("a", doubling(200))]), "expected a tensor"),
        (dumps([(doubling(200), Shared(torch.zeros(1)))]), "Expected `str`"),
        (b"\x80\x04})" + b"\x85" * 200_000 + b"Ns.", "in the place of a str"),
        (b"\x80\x04]" + b"N" * 2**22, "opcodes"),
        (b"", "exhausted"),
    ],
    ids=["cpu", "function", "float", "wide", "wide-name", "deep-key", "long", "empty"],
)
def test_it_refuses_all_else(pickled, cause, monkeypatch):
    monkeypatch.setattr("sidecar.weights.transfer.serialized.MAX_OPCODES", 2**18)
    with pytest.raises(WeightUpdateError, match=cause):
        read_serialized(as_text(pickled), is_bucket=False)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"offset": 1}, "past its storage"),
        ({"shape": [2**40], "stride": [0]}, "past its storage"),
        ({"stride": [1, 1]}, "differ in length"),
        ({"counter_file": b"/anothers_memory"}, "as torch makes them"),
        ({"counter_offset": 10_000}, "as torch makes them"),
        ({"memory": b"short"}, "as torch makes them"),
        ({"event": None}, "as torch makes them"),
        ({"dtype": "Tensor"}, "not a dtype"),
        ({}, "needs an engine on a GPU"),
    ],
)
def test_a_handle_is_checked_before_torch_sees_it(change, cause):
    payload = read_serialized(as_text(dumps({"a": Shared(torch.zeros(4))})), is_bucket=False)
    payload.handles = [("a", msgspec.structs.replace(payload.handles[0][1], **change))]
    with pytest.raises(WeightUpdateError, match=cause):
        payload.open(CPU)


def mutated(draw, samples):
    data = bytearray(draw.choice(samples))
    for _ in range(draw.choice([1, 1, 2, 5])):
        at, other = draw.randrange(len(data) + 1), draw.choice(samples)
        start = draw.randrange(len(other))
        pieces = [b"", draw.randbytes(1), bytes([draw.choice(OPCODES)]), other[start : start + 20]]
        data[at : at + draw.choice([0, 1, 1, 9])] = draw.choice(pieces)
    return data


OPCODES = [each[0] for name, each in vars(pickle).items() if name.isupper() and type(each) is bytes]


def fuzz(seed, count):
    """Return how many of the payloads were read."""
    samples = [
        make(NAMED, "u", protocol) for make in (slimes_bucket, verls_list) for protocol in (3, 4)
    ]
    draw, num_read = random.Random(seed), 0
    for _ in range(count):
        with suppress(WeightUpdateError):
            payload = read_serialized(as_text(mutated(draw, samples)), draw.random() < 0.5)
            num_read += 1
            payload.open(CPU)
    return num_read


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_mutated_payloads_raise_nothing_else():
    assert 100 < fuzz(seed=1, count=10_000) < 5000
