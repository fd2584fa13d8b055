"""The reader of the wire format agrees with protobuf, and damaged bytes are only ever refused."""

import io
import random

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx.helper import make_node

import serrano_py as sr
from serrano_py.onnx_io.wire import without_weights
from tests.onnx_io.small_models import B, W, X, onnx_model

NODES = [
    make_node("Gemm", ["x", "w", "b"], ["h"], "dense", alpha=0.5),
    make_node("Constant", [], ["s"], value=onnx.numpy_helper.from_array(np.array([0, 2, -1]))),
    make_node("Reshape", ["h", "s"], ["r"]),
    make_node("Transpose", ["r"], ["t"], perm=[0, 2, 1]),
    make_node("Gather", ["t", "i"], ["g"], axis=1),
    make_node("Cast", ["g"], ["c"], to=onnx.TensorProto.DOUBLE),
    make_node("Softmax", ["c"], ["y"], axis=-1),
]
DATA = onnx_model(NODES, {"x": X}, {"w": W, "b": B, "i": [2, 0]}).SerializeToString()


def mutated(seed):
    rng, data = random.Random(seed), bytearray(DATA)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, other = rng.randrange(len(data)), rng.randrange(len(data))
        length, replacement = rng.choice(
            [
                *[(1, [data[at] ^ 1 << rng.randrange(8)])] * 4,
                *[(1, [rng.choice([0, 1, 2, 7, 0x7F, 0x80, 0xFF])])] * 3,
                (rng.randrange(8), b""),
                (0, data[other : other + 12]),
                (10, b"\xff" * 9 + b"\x01"),
            ]
        )
        data[at : at + length] = replacement
    return bytes(data)


def reassembled(data):
    structure, spans = without_weights(io.BytesIO(data))
    model = onnx.ModelProto.FromString(structure)
    for tensor, span in zip(model.graph.initializer, spans, strict=True):
        assert not tensor.HasField("raw_data")
        if span is not None:
            tensor.raw_data = data[span.offset : span.offset + span.length]
    return model


@pytest.mark.parametrize("data", [DATA, DATA * 2], ids=["once", "merged with itself"])
def test_the_structure_and_the_spans_make_up_the_model(data):
    assert reassembled(data) == onnx.ModelProto.FromString(data)


def test_what_is_accepted_means_what_it_means_to_protobuf():
    accepted = 0
    for data in map(mutated, range(2000)):
        try:
            model = reassembled(data)
        except (sr.ModelError, DecodeError):
            continue
        assert model.SerializeToString() == onnx.ModelProto.FromString(data).SerializeToString()
        accepted += 1
    assert accepted > 200


def test_every_truncation_is_refused():
    for length in range(len(DATA)):
        with pytest.raises(sr.ModelError):
            sr.load(DATA[:length])


def outcome(data):
    try:
        model = sr.load(data)
    except sr.ModelError:
        return "refused"
    try:
        model.run({"x": X})
    except sr.InputError:  # it has become a model of other inputs
        return "other"
    return "ran"


def test_a_damaged_model_works_or_is_refused():
    assert {outcome(mutated(seed)) for seed in range(600)} >= {"refused", "ran"}
