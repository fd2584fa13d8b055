"""Each speed path shows in the plan, and says why when it is nearly taken.

A path that is lost changes no result, so only these tests notice. Each is run again with its path
switched off, to prove that it would. Nothing is compiled or run here: other tests check the values.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.backends.cpu import backend, fourier
from serrano_py.backends.cpu.attention import decode, prefill
from serrano_py.backends.cpu.conv import direct, im2col, planar, winograd
from serrano_py.backends.cpu.elementwise import nests, tiny_formulas
from serrano_py.backends.cpu.elementwise.formulas import Vectors
from serrano_py.backends.cpu.gemm import dots, formats, matmul, packing, split_k
from serrano_py.backends.cpu.gemm.formats import bfloat16, decoded, int4, int8
from serrano_py.backends.cpu.reductions import argmax
from serrano_py.backends.cpu.routines import Call, Emitter
from serrano_py.backends.cpu.sorting import merge_sort
from serrano_py.compiler import fusion, groups, planner, rewrites, variants
from serrano_py.compiler.lowering import Lowering
from serrano_py.core.dtypes import FLOAT16
from serrano_py.graph.autodiff import gradient_sum
from serrano_py.models.model import runner_of
from serrano_py.models.requests import Request, program_for
from serrano_py.operators.elementwise import without_unused
from serrano_py.operators.integer_products import ConvIntegerOperator
from serrano_py.operators.quantization import AllowInt8ActivationsOperator, DequantizeLinearOperator
from serrano_py.operators.views import UnsliceOperator
from serrano_py.operators.windows import Window
from serrano_py.plan.steps import KernelLaunch, PythonLaunch
from tests.compiler.checking import layer_norm, normal, softmax
from tests.compiler.test_architectures import repeated
from tests.onnx_io.families.quantized_nodes import n_bits

W, LARGE = normal(8, 8), normal(128, 128)
BYTES = (LARGE * 20).astype("int8")
HEADS = (1, 2, 40, 8)


@dataclasses.dataclass(frozen=True)
class Uncompiled:
    """Stands in a launch's words for the code of a routine."""

    routine: Callable
    vectors: object = dataclasses.field(default=None, compare=False)
    address = 0


@pytest.fixture(autouse=True)
def nothing_is_compiled(monkeypatch):
    monkeypatch.setattr(
        Call, "_compile", lambda call, _: Uncompiled(call.routine, call.arguments.get("vectors"))
    )


def half(*shape):
    return sr.TensorSpec(shape, "float16")


def planned(function, *specs, carry=(), precision="float32"):
    """What makes the plan of `function`, of the inputs x0, x1, ... and the outputs y0, y1, ..."""

    def make():
        graph = sr.Graph()
        typed = [x if isinstance(x, sr.TensorSpec) else sr.TensorSpec(x, "float32") for x in specs]
        results = function(*(graph.input(f"x{i}", x.shape, x.dtype) for i, x in enumerate(typed)))
        for index, y in enumerate(results if isinstance(results, tuple) else [results]):
            graph.output(f"y{index}", y)
        return plan_of(graph, carry, precision)

    return make


def plan_of(graph, carry=(), precision="float32"):
    """For a run whose feeds are zeros, if those choose among plans."""
    plans = program_for(graph, Request(precision=precision, carry=carry)).plans
    if switches := plans.switches:
        plans = plans.switched(switches, {x: np.zeros(x.shape, x.dtype) for x in switches.feeds})
    return plans.plan(None)


def four_bits():
    proto = n_bits(128, 128, size=32, rows=(1,)).having(accuracy_level=4).proto()
    return plan_of(runner_of(sr.load(proto)).graph)


def on_a_device_with_narrow_factors():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(backend.CpuBackend, "narrow_factors", (FLOAT16,))
        return planned(lambda a, b: a @ b, half(8, 8), half(8, 8))()


def with_bfloat16(function, *specs):
    def make():
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(dots, "has_fast_bfloat16", lambda _: True)
            return planned(function, *specs, precision="bfloat16")()

    return make


def bytes_on_another_device():
    def convolve(x):
        return ConvIntegerOperator(Window.of((3, 3)))(x, normal(16, 16, 3, 3).astype("int8"))

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(backend.CpuBackend, "device", 0)
        return planned(convolve, sr.TensorSpec(IMAGE, "uint8"))()


# What the graphs are made of.


def weight(x, array):
    return x.graph.parameter("w", array)


def assigned(x, array):
    """A weight that each run changes."""
    w = weight(x, array)
    x.graph.assign(w, w * 0.5)
    return w


def conv(x, size, **options):
    return F.conv2d(x, normal(16, 16, size, size), **options)


def wide_conv(x):
    return F.conv2d(x, normal(32, 16, 3, 3), stride=2)


def attend(q, k, v, mask=None):
    scores = q @ k.mT
    return softmax(scores if mask is None else scores + mask) @ v


def attend_to_cache(q, cache, new, scaled=lambda keys: keys * 0.5):
    keys = np.concatenate([cache, new], 2)
    return keys, attend(q, scaled(keys), keys)


def dequantized(x, scale=0.5, axis=1):
    return DequantizeLinearOperator("float32", axis=axis)(x, np.float32(scale))


def deep_formula(x):
    for _ in range(20):
        x = np.tanh(x)
    return x


def scan(x):
    return F.scan(lambda carry, row: (np.tanh(carry + row), None), x[0], x)[0]


CACHE = (1, 2, 1, 8), (1, 2, "past", 8), (1, 2, 1, 8)
IMAGE = (1, 16, 20, 20)
SMALL_IMAGE = (1, 16, 10, 10)  # whose lines are too short for vectors of pixels
UINT8S, INT8S = sr.TensorSpec((8, 8), "uint8"), sr.TensorSpec((8, 8), "int8")


# What a plan shows.


def steps(count):
    return lambda plan: len(plan.steps) == count


def launches(count):
    return lambda plan: len(plan.launches) == count


def calls(routine):
    def is_called(plan):
        kernels = (x for x in plan.launches if isinstance(x, KernelLaunch) and x.tiles != 0)
        return any(Uncompiled(routine) == word for x in kernels for word in x.words)

    return is_called


def never_calls(routine):
    return lambda plan: not calls(routine)(plan)


def computes_at_most(elements):
    return lambda plan: all(y.view.size <= elements for x in plan.steps for y in x.outputs)


def allocates(count):
    return lambda plan: sum(len(step.writes) for step in plan.steps) == count


def has_no_python(plan):
    return not any(isinstance(launch, PythonLaunch) for launch in plan.launches)


def has_a_mask_function(plan):
    """Beside the formulas of the softmax and of the epilogue."""
    (launch,) = plan.launches
    routines = [word.routine for word in launch.words if isinstance(word, Uncompiled)]
    return sum(each.__module__.endswith("formulas") for each in routines) == 3


# How a path is switched off.


def replacing(owner, name, value):
    return lambda monkeypatch: monkeypatch.setattr(owner, name, value)


def answering(owner, name, answer):
    return replacing(owner, name, lambda *_: answer)


def without_format(module):
    return replacing(formats, "FORMATS", [x for x in formats.FORMATS if x is not module.prepare])


def without_rewrite(name):
    return replacing(rewrites, "REWRITES", [x for x in rewrites.REWRITES if x.name != name])


class Path(NamedTuple):
    make_plan: Callable
    is_taken: Callable
    switch_off: Callable | None = None


REWRITES = {
    "absorb broadcasts": Path(
        planned(lambda x, y: F.broadcast(np.tanh(x), (8, 8)) + y, (8, 1), (8, 8)), steps(1)
    ),
    "merge reshapes": Path(
        planned(lambda x: -x.T.reshape(-1).reshape(4, 2, 4), (8, 4)), launches(1)
    ),
    "cancel casts": Path(
        planned(lambda x: x.astype("float32").astype("float16").T + 1, half(8, 4)), steps(1)
    ),
    "remove no-ops": Path(planned(lambda x: np.tanh((x @ W).transpose(0, 1)), (8, 8)), steps(1)),
    "keep channels last": Path(
        planned(lambda x: conv(F.relu(conv(x, 1)), 1).sum(), SMALL_IMAGE), steps(3)
    ),
    "keep planes": Path(planned(lambda x: F.relu(F.avg_pool2d(x, 2, 1)), IMAGE), launches(1)),
    "absorb padding": Path(
        planned(lambda x: conv(np.pad(conv(x, 3), [(0, 0), (0, 0), (0, 1), (2, 1)]), 3), IMAGE),
        steps(3),
    ),
    "slide over planes": Path(
        planned(lambda x: F.max_pool2d(x, 2, 1), IMAGE), calls(planar.compute_blocks)
    ),
    "sink a reshape below elementwise": Path(
        planned(lambda x: np.tanh((x @ W).reshape(6, 8)).reshape(2, 3, 8), (2, 3, 8)), steps(1)
    ),
    "transpose before restacking": Path(
        planned(
            lambda q, k, v: attend(q, repeated(k, 3), repeated(v, 3)), (1, 6, 40, 8), HEADS, HEADS
        ),
        launches(1),
    ),
    "gather before widening": Path(
        planned(
            lambda table, i: F.gather(table.astype("float32"), i),
            half(100, 8),
            sr.TensorSpec((2,), "int64"),
        ),
        computes_at_most(2 * 8),
    ),
    "gather by strides": Path(
        planned(lambda x: x[np.arange(40)[:, None] * 8 + np.arange(32)] @ normal(32, 32), (400,)),
        steps(1),
    ),
    "push a slice through a matmul": Path(
        planned(lambda x: np.tanh(x @ W)[-1], (100, 8)), computes_at_most(8)
    ),
    "keep the KV cache narrow": Path(
        planned(
            lambda cache, x: np.concatenate([cache, x * 2]),
            half("past"),
            half(1),
            carry=(("x0", "y0"),),
        ),
        lambda plan: len(plan.growths) == 1,
    ),
    "keep reduced axes": Path(
        planned(lambda x: x / np.sqrt((x * x).sum(1))[:, None], (8, 40)), steps(1)
    ),
    "interleave columns": Path(
        planned(lambda x, y: np.stack([x, y], -1), (500,), (500,)), launches(1)
    ),
    "pick a column": Path(
        planned(lambda x, y: np.stack([x, y], -1)[:, 1] + 1, (500,), (500,)), steps(1)
    ),
    "compute by columns": Path(
        planned(lambda x, y: (np.stack([x, y], -1) * 2)[:, 1], (500,), (500,)), steps(1)
    ),
    "canonicalize matmul": Path(planned(lambda a, b: a @ b, INT8S, (8, 8)), steps(2)),
    "sink a reshape below a matmul": Path(
        planned(lambda x, y: (x.reshape(6, 8) @ W).reshape(2, 3, 8) + y, (2, 3, 8), (2, 3, 8)),
        steps(1),
    ),
    "multiply quantized values": Path(
        planned(lambda a, b: dequantized(a) @ dequantized(b), UINT8S, INT8S), calls(int8.multiply)
    ),
    "convolve quantized values": Path(
        planned(
            lambda x, w: F.conv2d(dequantized(x), dequantized(w)),
            sr.TensorSpec(IMAGE, "uint8"),
            sr.TensorSpec((8, 16, 3, 3), "int8"),
        ),
        lambda plan: calls(int8.multiply)(plan) and never_calls(im2col.unfold)(plan),
    ),
    "unfold bytes": Path(bytes_on_another_device, calls(im2col.unfold)),
    "multiply in int8": Path(
        planned(lambda x: x @ LARGE, (8, 128), precision="int8"), calls(int8.multiply)
    ),
    "convolve in int8": Path(planned(wide_conv, IMAGE, precision="int8"), calls(int8.multiply)),
    "multiply in bfloat16": Path(
        with_bfloat16(lambda x: x @ LARGE, (8, 128)), calls(bfloat16.multiply)
    ),
    "convolve in bfloat16": Path(with_bfloat16(wide_conv, IMAGE), calls(bfloat16.multiply)),
    "round the KV cache": Path(
        planned(attend_to_cache, *CACHE, carry=(("x1", "y0"),), precision="int8"),
        lambda plan: (
            [each.present.dtype for each in plan.growths] == [ml_dtypes.bfloat16]
            and len(plan.steps) == 2
        ),
    ),
    "rematerialize a scaled constant": Path(
        planned(lambda x, scale: x @ W * (scale * W[0]), (8, 8), ()), steps(1)
    ),
    "fuse into attention": Path(planned(attend_to_cache, *CACHE), steps(2)),
    "multiply narrow floats": Path(on_a_device_with_narrow_factors, steps(1)),
    "hoist elementwise": Path(planned(lambda x, y: y @ ((x @ W).T * 2), (8, 8), (8, 8)), steps(2)),
    "canonicalize reduction": Path(planned(lambda x: x.sum((0, 2)), (2, 3, 4)), steps(2)),
    "unroll a shallow matmul": Path(
        planned(lambda x, y: x @ y, ("n", 3), (3, 3)), never_calls(packing.pack)
    ),
    "multiply a column by a row": Path(
        planned(lambda x, y: (x @ y).max(1), (64, 1), (1, 64)), steps(1)
    ),
    "share a masked operand": Path(
        planned(lambda g, x: g @ without_unused(x, g.mT), (8, 1, 30), (30, 40)),
        computes_at_most(30 * 40),
    ),
    "multiply columns together": Path(
        planned(lambda x, y: x @ y, (40, 30), (16, 30, 1)), calls(packing.pack)
    ),
    "rematerialize an outer product": Path(
        planned(lambda x, y: ((z := x * y).sum(0), abs(z).max(1)), (512, 1), (512,)),
        computes_at_most(512),
    ),
    "add a sparse term in place": Path(
        planned(
            lambda x, y: gradient_sum(np.tanh(x), UnsliceOperator((40, 40), [1], [3])(y)),
            (40, 40),
            (2, 40),
        ),
        launches(2),
    ),
    "take the top one by argmax": Path(
        planned(lambda x: F.top_k(x, 1), (9, 9)), calls(argmax.find)
    ),
    "skip an unread Q": Path(
        planned(lambda x: np.linalg.qr(x).R, (200, 100)), computes_at_most(100 * 100)
    ),
    "interleave small matrices": Path(planned(np.linalg.cholesky, (5, 3, 3)), launches(1)),
    "inline a small factorization": Path(planned(np.linalg.qr, (5, 3, 3)), has_no_python),
    "canonicalize sort": Path(planned(np.sort, (3, 100)), calls(merge_sort.sort_runs)),
}
#: Without these, what is left of this function is not made of primitives.
NEEDED_REWRITES = {"canonicalize elementwise": abs, "canonicalize reshape": np.squeeze}

NO_GENERAL_FORMULAS = replacing(backend.CpuBackend, "has_general_formulas", False)
ACROSS_ROWS = Vectors(across_rows=True, length=3)

PATHS = {
    **{name: x._replace(switch_off=without_rewrite(name)) for name, x in REWRITES.items()},
    "elementwise fusion": Path(
        planned(lambda x: np.tanh(x) * x + 1, (8,)),
        steps(1),
        answering(fusion._Fuser, "_may_join", False),
    ),
    "fusion of row reductions": Path(
        planned(layer_norm, (8, 8)), steps(1), answering(groups.Grouper, "_is_general", False)
    ),
    "a reduction of a formula": Path(
        planned(lambda x: np.isnan(x).any(0), (40, 40)), launches(1), NO_GENERAL_FORMULAS
    ),
    "softmax down the columns": Path(
        planned(lambda x: softmax(x, 0), (40, 40)), launches(1), NO_GENERAL_FORMULAS
    ),
    "a gather in a formula": Path(
        planned(lambda x, i: x[i + 1] * 2, (40,), sr.TensorSpec((9,), "int64")),
        launches(1),
        NO_GENERAL_FORMULAS,
    ),
    "concatenation in place": Path(
        planned(lambda x: np.pad(x * 2, 1), (8, 8)), launches(5), NO_GENERAL_FORMULAS
    ),
    "reading a concatenation piece by piece": Path(
        planned(lambda x: np.roll(x, 1, 0) + np.roll(x, 1, 1), (99, 99)),
        allocates(1),
        answering(fusion, "_piecewise", {}),
    ),
    "writing a transposed result": Path(
        planned(lambda x: (x + 1).T, (99, 3)),
        launches(1),
        answering(backend.CpuBackend, "writes_as_fast", False),
    ),
    "lanes across short rows": Path(
        planned(lambda x, y: x * y, (99, 3), (3,)),
        lambda plan: (
            ACROSS_ROWS in [getattr(word, "vectors", 0) for word in plan.launches[0].words]
        ),
        replacing(nests, "SHORT", 0),
    ),
    "a thin product": Path(
        planned(lambda a, b: a @ b, (99, 99), (99,)),
        never_calls(packing.pack),
        answering(matmul, "_is_thin", False),
    ),
    "a deep product": Path(
        planned(lambda x: x.T @ x, (10_000, 20)),
        calls(split_k.compute_tile),
        answering(matmul, "_is_deep", False),
    ),
    "argmax of a transposed tensor": Path(
        planned(lambda x: x.T.argmax(1), (40, 40)),
        launches(1),
        replacing(argmax, "_as_stored", lambda x, axis, step: (step.dense(x), axis)),
    ),
    "epilogue of a matmul": Path(
        planned(lambda x: np.tanh(x @ W), (8, 8)),
        steps(1),
        answering(fusion._Fuser, "_product_for_epilogue", None),
    ),
    "epilogue of a convolution": Path(
        planned(lambda x: F.relu(conv(x, 1)).sum(), IMAGE),
        steps(2),
        answering(fusion._Fuser, "_product_for_epilogue", None),
    ),
    "attention fusion": Path(
        planned(attend, HEADS, HEADS, HEADS),
        steps(1),
        answering(fusion._Fuser, "_softmax_before", None),
    ),
    "grouped-query attention": REWRITES["transpose before restacking"]._replace(
        switch_off=answering(fusion._Fuser, "_joined_heads", [])
    ),
    "decode attention": Path(
        planned(attend, (1, 2, 1, 8), (1, 2, 500, 8), (1, 2, 500, 8)),
        calls(decode.score),
        answering(decode, "suits", 0),
    ),
    "skipping masked keys": Path(
        planned(attend, HEADS, HEADS, HEADS, (40, 40)),
        has_a_mask_function,
        answering(prefill, "visibility", None),
    ),
    "Winograd": Path(
        planned(lambda x: conv(x, 3), IMAGE),
        calls(winograd.compute_tile),
        answering(direct, "suits_winograd", 0),
    ),
    "native FFT": Path(
        planned(lambda x: F.stft(x, normal(400), 160), (1, "samples", 1)),
        has_no_python,
        answering(fourier, "obstacle", "it is switched off"),
    ),
    "1x1 convolution in place": Path(
        planned(lambda x: conv(x, 1), SMALL_IMAGE),
        never_calls(im2col.gather),
        answering(direct, "_in_place", None),
    ),
    "packed weights": Path(
        planned(lambda x: x @ weight(x, W), (8, 8)),
        never_calls(packing.pack),
        answering(Lowering, "expression_of", None),
    ),
    "tiny formulas in a loop": Path(
        planned(scan, (9, 3)),
        lambda plan: any(launch.inlined for launch in plan.launches),
        answering(tiny_formulas, "try_lower", False),
    ),
    "packed filters": Path(
        planned(lambda x: conv(x, 1, channels_last=True), (1, 20, 20, 16)),
        never_calls(packing.pack),
        answering(Lowering, "expression_of", None),
    ),
    "narrow weights": Path(
        planned(lambda x: x @ dequantized(weight(x, BYTES)), (1, 128)),
        calls(decoded.multiply),
        without_format(decoded),
    ),
    "int8 activations": Path(four_bits, calls(int4.multiply), without_format(int4)),
    "int8 product": REWRITES["multiply quantized values"]._replace(switch_off=without_format(int8)),
    "transposing copy": Path(
        planned(lambda x: x.T, (40, 40)),
        calls(packing.pack),
        answering(backend, "_as_transposition", None),
    ),
    "batching": Path(
        planned(lambda x: x @ weight(x, LARGE), (1, 128)),
        lambda plan: bool(plan.shared_offsets),
        answering(Emitter, "may_share", False),
    ),
    "growth in place": Path(
        planned(attend_to_cache, *CACHE, carry=(("x1", "y0"),)),
        lambda plan: len(plan.growths) == 1 and len(plan.steps[0].launches) == 1,
        answering(planner, "grow_in_place", []),
    ),
    "native loops": Path(
        planned(scan, (5, 8)), has_no_python, replacing(backend.CpuBackend, "control", None)
    ),
    "switches": Path(
        planned(
            lambda x, flag: F.cond(flag, lambda: -x, lambda: x * x), (8,), sr.TensorSpec((), bool)
        ),
        lambda plan: has_no_python(plan) and len(plan.launches) == 1,
        answering(variants, "switches_of", None),
    ),
}


def test_every_rewrite_has_a_case():
    assert sorted(each.name for each in rewrites.REWRITES) == sorted([*REWRITES, *NEEDED_REWRITES])


@pytest.mark.parametrize("name", PATHS)
def test_a_path_is_taken_until_it_is_switched_off(name, monkeypatch):
    make_plan, is_taken, switch_off = PATHS[name]
    assert is_taken(plan := make_plan())
    assert name not in {miss.path for miss in plan.misses}
    switch_off(monkeypatch)
    assert not is_taken(make_plan())


@pytest.mark.parametrize("name", NEEDED_REWRITES)
def test_a_trace_needs_its_canonical_forms(name, monkeypatch):
    make_plan = planned(NEEDED_REWRITES[name], (8, 1))
    assert len(make_plan().steps) == 1
    without_rewrite(name)(monkeypatch)
    with pytest.raises(AssertionError, match="is no primitive"):
        make_plan()


#: A path, a part of the reason, and a graph that just misses the path for that reason.
NEAR_MISSES = [
    (
        "multiply in int8",
        "no multiple of 16",
        planned(lambda x: x @ LARGE[:100], (8, 100), precision="int8"),
    ),
    ("multiply in bfloat16", "odd", with_bfloat16(lambda x: x @ LARGE[:99], (8, 99))),
    (
        "keep channels last",
        "order of the elements",
        planned(lambda x: conv(x, 1).prod(1), SMALL_IMAGE),
    ),
    ("push a slice through a matmul", "stack", planned(lambda x: (x @ x)[:, 0], (2, 8, 8))),
    (
        "push a slice through a matmul",
        "indices are a tensor",
        planned(lambda x, i: F.gather(x @ W, i), (8, 8), sr.TensorSpec((2,), "int64")),
    ),
    (
        "keep the KV cache narrow",
        "does not return",
        planned(lambda cache, x: np.concatenate([cache, x * 2]).sum(), half("past"), half(1)),
    ),
    (
        "multiply quantized values",
        "changes along the inner axis",
        planned(lambda a, b: dequantized(a, W[0]) @ dequantized(b), UINT8S, INT8S),
    ),
    (
        "multiply quantized values",
        "inner axis is open",
        planned(lambda a: dequantized(a).T @ dequantized(a), sr.TensorSpec(("n", 8), "int8")),
    ),
    (
        "fuse into attention",
        "another tensor",
        planned(lambda q, *rest: attend_to_cache(q, *rest, lambda keys: keys * q), *CACHE),
    ),
    (
        "fuse into attention",
        "needs a type",
        planned(lambda *xs: attend_to_cache(*xs, lambda k: k.astype("int32").astype("f")), *CACHE),
    ),
    ("elementwise fusion", "too large", planned(deep_formula, (8,))),
    ("epilogue fusion", "reduces whole rows", planned(lambda x: layer_norm(x @ W), (8, 8))),
    ("epilogue fusion", "is an output", planned(lambda x: (y := x @ W, -y), (8, 8))),
    ("epilogue fusion", "broadcasts", planned(lambda x, y: x @ W + y, (8, 8), (2, 8, 8))),
    ("epilogue fusion", "another product", planned(lambda x: x @ W + x @ W.T, (8, 8))),
    ("attention fusion", "is an output", planned(lambda x: (p := softmax(x @ x), p @ x), (8, 8))),
    ("attention fusion", "keys are a weight", planned(lambda x: softmax(x @ W) @ x, (8, 8))),
    ("attention fusion", "no row's maximum", planned(lambda x: layer_norm(x @ x) @ x, (8, 8))),
    (
        "skipping masked keys",
        "does not show",
        planned(lambda x, mask: (softmax(x @ x) + mask) @ x, (40, 40), (40, 40)),
    ),
    ("native FFT", "factor", planned(lambda x: F.stft(x, normal(37), 9), (1, 99, 1))),
    ("Winograd", "stride", planned(lambda x: conv(x, 3, stride=2), IMAGE)),
    ("1x1 convolution in place", "strided", planned(lambda x: conv(x, 1, stride=2), IMAGE)),
    ("packed weights", "stack", planned(lambda x: x @ weight(x, normal(2, 8, 8)), (8, 8))),
    ("packed weights", "runs change it", planned(lambda x: x @ assigned(x, W), (8, 8))),
    (
        "packed weights",
        "runs change it",
        planned(lambda x: F.conv2d(x, assigned(x, normal(16, 16, 1, 1))), SMALL_IMAGE),
    ),
    (
        "narrow weights",
        "blocks of a column",
        planned(lambda x: x @ dequantized(weight(x, BYTES), LARGE[0], axis=0), (1, 128)),
    ),
    (
        "int8 activations",
        "packed into bytes",
        planned(
            lambda x: x @ AllowInt8ActivationsOperator()(dequantized(weight(x, BYTES))), (1, 128)
        ),
    ),
    ("batching", "evenly spaced", planned(lambda x: x[:, :2] @ weight(x, LARGE), (2, 3, 128))),
    (
        "native kernel",
        "these types",
        planned(F.negative, sr.TensorSpec((8,), ml_dtypes.float8_e5m2)),
    ),
    (
        "native kernel",
        "data decides",
        planned(lambda x, shape: F.reshape(x, shape), (8, 8), sr.TensorSpec((2,), "int64")),
    ),
]


@pytest.mark.parametrize(
    ("path", "reason", "make_plan"), NEAR_MISSES, ids=[f"{x[0]}: {x[1]}" for x in NEAR_MISSES]
)
def test_a_near_miss_says_why(path, reason, make_plan):
    misses = make_plan().misses
    assert any(miss.path == path and reason in miss.reason for miss in misses), misses


def test_a_miss_names_its_node_even_inside_a_loop():
    def step(carry, row):
        product = sr.operators.MatMulOperator(operator_label="projection")(carry, W)
        return layer_norm(product), None

    plan = planned(lambda x: F.scan(step, x[0], x)[0], (5, 2, 8))()
    assert [(miss.path, miss.node) for miss in plan.misses] == [("epilogue fusion", "projection")]
