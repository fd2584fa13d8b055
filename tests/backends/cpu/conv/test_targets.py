"""The kernels on windows, for vector units other than this machine's."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.backends import devices
from serrano_py.backends.cpu import routines
from serrano_py.codegen.linker import machine_code
from serrano_py.codegen.target import describe, host
from serrano_py.core.caches import BoundedCache
from serrano_py.graph.values import interpret
from tests.compiler.checking import assert_close, normal


def network():
    """Every kernel, with a tail in each of its loops, forward and back."""
    graph = sr.Graph()
    x, w = graph.input("x", (2, 3, 9, 8)), graph.input("w", (101, 3, 3, 3))
    y = np.tanh(F.conv2d(x, w, padding=1))
    y = F.conv2d(y, normal(101, 1, 2, 3) / 3, stride=2, groups=101)
    y = F.conv2d(F.avg_pool2d(y, 2, 1), normal(5, 101, 2, 2) / 20, padding=2, dilation=2)
    for index, value in enumerate([y, *sr.gradients(F.max_pool2d(y, 2), [x, w])]):
        graph.output(f"y{index}", value)
    z = graph.input("z", (1, 19, 10, 9))
    graph.output("by_winograd", F.conv2d(z, normal(19, 19, 3, 3) / 9, padding=1))
    return graph


@pytest.mark.parametrize("vector_bytes", [16, 64])
def test_other_widths_equal_the_numpy_forms(vector_bytes, monkeypatch):
    # LLVM splits or widens a vector that the host has no register for, so any width runs anywhere.
    target = dataclasses.replace(host(), vector_bytes=vector_bytes, vector_registers=32)
    monkeypatch.setattr(devices, "host", lambda: target)
    graph = network()
    feeds = {x: normal(*x.shape) / 2 for x in graph.inputs.values()}
    results = sr.Model(graph).run({x.name: array for x, array in feeds.items()})
    assert_close(tuple(results.values()), interpret([*graph.outputs.values()], feeds), 1e-4)


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "register"),
    [
        ("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f", "%zmm"),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", ".4s"),
    ],
)
def test_they_compile_for_other_processors(triple, cpu, features, register, monkeypatch):
    listings = []

    def compile_only(source, names, target):
        listings.append(machine_code(source, target, assembly=True))
        return SimpleNamespace(address=0)

    monkeypatch.setattr(devices, "host", lambda: describe(triple, cpu, features))
    monkeypatch.setattr(routines, "Library", compile_only)
    monkeypatch.setattr(routines, "_compiled", BoundedCache(64))
    sr.Model(network())
    assert register in "".join(listings)
