"""Quotients, remainders and casts to integers, all of which are exact."""

import math
import re

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.backends import devices
from serrano_py.codegen.target import describe, host
from tests.backends.cpu.sweep import baseline, differ
from tests.codegen.assembly import listings_for
from tests.compiler.checking import model_of, run

INTEGERS = [sign + size for sign in "iu" for size in "1248"]
LINUX = "x86_64-unknown-linux-gnu"
AVX2 = describe(LINUX, "haswell", "+avx2,+fma")
AVX512 = describe(LINUX, "cascadelake", "+avx512f,+avx512bw,+avx512dq")


@pytest.fixture(params=[host, baseline])
def _on_each_processor(request, monkeypatch):
    monkeypatch.setattr(devices, "host", request.param)


def of_every_size(rng, dtype, count):
    limits = np.iinfo(dtype)
    x = rng.integers(limits.min, limits.max, count, dtype, endpoint=True)
    ends = np.array([limits.min, limits.min + 1, limits.max, limits.max - 1, 1, 2, 3], dtype)
    x = np.where(rng.random(count) < 0.2, rng.choice(ends, count), x)
    return x >> (rng.integers(-limits.bits, limits.bits, count).clip(0)).astype(dtype)


@pytest.mark.usefixtures("_on_each_processor")
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_divide_as_in_numpy(dtype):
    def function(a, b):
        return a // b, a % b, np.fmod(a, b), a // 7, a % 10

    rng = np.random.default_rng(0)
    a, b, steps = (of_every_size(rng, dtype, 30_011) for _ in range(3))
    b[b == 0] = 1
    a[::2] = (steps * b + rng.integers(-1, 2, a.size).astype(dtype))[::2]  # beside a multiple
    with np.errstate(over="ignore"):
        for got, want in zip(run(model_of(function, a, b), a, b), function(a, b), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.usefixtures("_on_each_processor")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_the_remainder_of_floats_is_exact(dtype):
    rng, limits, count = np.random.default_rng(0), np.finfo(dtype), 20_000
    any_bits = rng.integers(0, 256, (2, count * limits.bits // 8), np.uint8).view(dtype)
    multiples = any_bits[1] * np.rint(2 ** rng.uniform(0, limits.nmant + 3, count)).astype(dtype)
    near = [multiples, np.nextafter(multiples, 0), np.nextafter(multiples, np.inf), any_bits[0]]
    sizes = dtype([0, limits.smallest_subnormal, 0.1, 1, 3, limits.max, np.inf, np.nan])
    ends = np.reshape(np.meshgrid(*[np.append(sizes, -sizes)] * 2), (2, -1))
    x, y = np.hstack([ends, *([each, any_bits[1]] for each in near)])
    assert not differ(run(model_of(np.fmod, x, y), x, y), np.fmod(x, y)).any()


@pytest.mark.usefixtures("_on_each_processor")
@pytest.mark.parametrize("source", ["f2", "f4", "f8"])
def test_a_cast_to_an_integer_truncates_and_saturates(source):
    def saturated(number, limits):
        return 0 if math.isnan(number) else int(max(limits.min, min(limits.max, number)))

    if source == "f2" and devices.host().is_x86 and not devices.host().has("f16c"):
        source = "f4"  # for which such a processor would call a routine that a process may lack
    with np.errstate(over="ignore"):
        powers = np.append(2.0 ** np.arange(-1, 66), [0, np.inf, np.nan]).astype(source)
        anywhere = (2 ** np.random.default_rng(0).uniform(-2, 66, 500)).astype(source)
        sizes = np.hstack([powers, np.nextafter(powers, 0), np.nextafter(powers, np.inf), anywhere])
    x = np.append(sizes, -sizes)
    results = run(model_of(lambda x: tuple(map(x.astype, INTEGERS)), x), x)
    for got in results:
        assert got.tolist() == [saturated(number, np.iinfo(got.dtype)) for number in x.tolist()]


@pytest.mark.parametrize("target", [AVX2, AVX512], ids=["AVX2", "AVX-512"])
def test_nothing_goes_lane_by_lane(target, monkeypatch):
    listings = listings_for(target, monkeypatch)

    def kernel_of(function, dtype):
        listings.clear()
        model_of(function, *[sr.TensorSpec([4096], dtype)] * 2)
        return "".join(listings)

    for dtype in ["f4", "f8"]:
        casts = kernel_of(lambda x, _: sum(x.astype(to) > 1 for to in ["i4", "i8", "u8"]), dtype)
        assert not re.search(r"cvtts[sd]2", casts)
        assert re.search(r"vdivp[sd]", kernel_of(F.mod, dtype))
    for dtype in ["i1", "u2", "i4", "u4", *["i8", "u8"] * target.has("avx512dq")]:
        assert re.search(r"vdivp[sd]", kernel_of(np.fmod, dtype))
    for function in [F.sin, F.cos, F.tan, F.asin, F.acos, F.atan, lambda x: F.pow(x, x)]:
        assert re.search(r"vfmadd\d+pd", kernel_of(lambda x, _, f=function: f(x), "f8"))
