"""A user's program under strict mypy, which must see the types that the calls really give."""

import os
import typing
from pathlib import Path

import pytest

from serrano_py import functions

PROGRAM = """
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import serrano_py as sr
import serrano_py.numpy as snp
from serrano_py import functions as F
from serrano_py.delegates import Profiler
from serrano_py.operators import AddOperator, ReLUOperator

Array = NDArray[Any]
graph = sr.Graph()
x, a = graph.input("x", ("n", 4)), np.ones((2, 4), np.float32)


def same(value: object, kind: type) -> None:
    assert isinstance(value, kind), value


for array in (
    assert_type(F.exp(a), Array),
    assert_type(F.add([1.0], 2), Array),
    assert_type(F.relu(x=sr.Tensor(a)), Array),
    assert_type(F.concat([a, F.exp(a)]), Array),
    assert_type(F.reshape(a, (4, -1)), Array),
    assert_type(F.zeros([2, 3], np.int8), Array),
    assert_type(F.random_normal((2,)), Array),
    assert_type(F.top_k(a, 1)[1], Array),
    assert_type(F.max_pool2d(a[None], 2, padding=((0, 1), (0, 1))), Array),
    assert_type(AddOperator()(a, 1), Array),
):
    same(array, np.ndarray)

for symbol in (
    assert_type(F.exp(x), sr.Symbol),
    assert_type(F.add(a, F.exp(x)), sr.Symbol),
    assert_type(F.where(x > 0, 1.0, a), sr.Symbol),
    assert_type(F.layer_norm(x, bias=[1, 2, 3, 4]), sr.Symbol),
    assert_type(F.concat((a, x)), sr.Symbol),
    assert_type(F.stack([x, -x]), sr.Symbol),
    assert_type(F.reshape(x, [F.shape(x)[0], -1]), sr.Symbol),
    assert_type(F.zeros((F.shape(x)[0], 3)), sr.Symbol),
    assert_type(F.reshape(x, ("n", 2, 2)), sr.Symbol),
    assert_type(F.range(F.size(x)), sr.Symbol),
    assert_type(F.random_normal((2,), graph=graph), sr.Symbol),
    assert_type(F.split(x, 1, parts=2)[0], sr.Symbol),
    assert_type(F.dropout(x)[1], sr.Symbol),
    assert_type(F.cond(x.sum() > 0, lambda: x.sum(), lambda: 0.0), sr.Symbol),
    assert_type(F.cond(x.sum() > 0, lambda: (x, x), lambda: (x, -x))[0], sr.Symbol),
    assert_type(ReLUOperator()(x), sr.Symbol),
    x / x.shape[0] ** 0.5,
    assert_type(x.max(0).clip(0, 1).std(ddof=1).flatten().dot([1.0]), sr.Symbol),
    assert_type((2 * x).reshape(x.shape[0] * 2, -1).mean(0).T[1:] ** 2, sr.Symbol),
    assert_type((x @ a.T).sum(axis=(0, 1), keepdims=True).astype("int32"), sr.Symbol),
):
    same(symbol, sr.Symbol)


class Mish(sr.ElementwiseOperator):
    def formula(self, x: sr.Scalar) -> sr.Scalar:
        gate = assert_type(F.tanh(F.softplus(x)), sr.Scalar)
        return assert_type(F.where(x > 0, ReLUOperator()(x), 0.5) * gate, sr.Scalar)


same(assert_type(Mish()(a), Array), np.ndarray)


@sr.jit
def scaled(x: Array, by: float = 2.0) -> Array:
    y = assert_type(snp.zeros_like(x), Array)
    y += by * x / snp.linalg.norm(x) + snp.fft.fft(x).real * snp.pi
    return y


class Layer:
    @sr.jit(fast_math=True)
    def apply(self, x: Array) -> tuple[Array, int]:
        return F.fori_loop(0, 2, lambda i, x: x + i, x), 1


same(assert_type(scaled(a, by=3.0), Array), np.ndarray)
same(assert_type(scaled(a, delegate=Profiler()), Array), np.ndarray)
same(assert_type(Layer().apply(a), tuple[Array, int]), tuple)
same(assert_type(sr.value_and_grad(scaled)(a)[0], Array), np.ndarray)
same(assert_type(sr.vmap(scaled)(a), Array), np.ndarray)
same(assert_type(scaled.model(a), sr.Model), sr.Model)


async def awaited() -> None:
    assert_type(await scaled.run_async(a, 3.0), Array)
    assert_type(await Layer().apply.run_async(a, delegate=Profiler()), tuple[Array, int])


def mistakes() -> None:
    # Strict mypy refuses each of these comments if the line is not an error.
    F.exp(None)  # type: ignore[arg-type]
    F.softmax(x, axis="last")  # type: ignore[arg-type]
    F.exp(x).tolist()  # type: ignore[attr-defined]
    F.exp(a).eval()  # type: ignore[attr-defined]
    x.sum(1.5)  # type: ignore[arg-type]
    scaled(a, "twice")  # type: ignore[call-overload]
    Layer().apply()  # type: ignore[call-overload]
    sr.jit(scaled, fast=True)  # type: ignore[call-overload]
    snp.zeroes(3)  # type: ignore[attr-defined]
"""


def test_the_program_runs():
    exec(PROGRAM, {"__name__": "program"})


def test_the_program_type_checks(monkeypatch, tmp_path):
    api = pytest.importorskip("mypy.api")
    monkeypatch.setenv("MYPYPATH", str(Path(__file__).parent.parent))
    options = ["--strict", "--follow-imports=silent", "--config-file", os.devnull]
    report, errors, status = api.run([*options, "--cache-dir", str(tmp_path), "-c", PROGRAM])
    assert status == 0, report + errors


@pytest.mark.parametrize("name", functions.__all__)
def test_no_function_takes_or_gives_any(name):
    function = getattr(functions, name)
    for signature in typing.get_overloads(function) or [function]:
        hints = typing.get_type_hints(signature)
        assert "return" in hints and typing.Any not in hints.values()
