"""Attention gives a query the same bits from either kernel, and skips only what cannot matter."""

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from tests.compiler.checking import assert_close, model_of, normal, run, softmax

SPECS = (2, "new", 24), (2, "all", 24), (2, "all", 40), ("new", "all")
LEAST = np.finfo("f").min
SPELLINGS = {
    "added": lambda s, mask: softmax(s * 0.2 + mask),
    "scaled after": lambda s, mask: softmax((s + mask) / 8),
    "chosen": lambda s, mask: softmax(np.where(mask == 0, s, LEAST)),
    "capped": lambda s, mask: softmax(np.maximum(5 * np.tanh(s / 5) + mask, LEAST)),
}
#: A mask that looks like one which hides, and is not.
LOOKALIKES = {
    "a factor": lambda s, mask: softmax(
        (s / 100 + 1) * (mask / 2) * np.where(s > 0, 1, -1).astype("f")
    ),
    "a floor": lambda s, mask: softmax(s + mask) + 0.01,
    "a mean": lambda s, mask: softmax(s + mask) * s.mean(-1, keepdims=True),
    "decided by scores": lambda s, mask: softmax(np.where(s > 1, s, s + mask)),
}


def attention(weigh):
    return lambda q, k, v, mask: weigh(q @ k.mT, mask) @ v


def operands(new, total, hidden=LEAST):
    mask = np.where(np.tri(new, total, total - new), 0, hidden).astype("f")
    return normal(2, new, 24), normal(2, total, 24, seed=1), normal(2, total, 40), mask


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_prompt_and_its_steps_agree_bit_for_bit(name, three_workers):
    function = attention(SPELLINGS[name])
    model = model_of(function, *SPECS, scheduler=three_workers)
    q, k, v, mask = operands(300, 300)
    whole = run(model, q, k, v, mask)
    assert_close(whole, function(q, k, v, mask))
    for start, end in [(7, 9), (126, 128), (127, 129), (250, 274), (298, 300)]:
        part = run(model, q[:, start:end], k[:, :end], v[:, :end], mask[start:end, :end])
        assert part.tobytes() == whole[:, start:end].tobytes()

    v[:, -1] = np.nan  # which shows wherever its key is not skipped
    assert run(model, q, k, v, mask)[:, :200].tobytes() == whole[:, :200].tobytes()


@pytest.mark.parametrize(("depth", "features"), [(16, 48), (64, 160), (20, 12), (6, 10)])
def test_one_query_gets_the_same_bits(depth, features, three_workers):
    function = attention(SPELLINGS["added"])
    specs = (2, "new", depth), (2, "all", depth), (2, "all", features), ("new", "all")
    model = model_of(function, *specs, scheduler=three_workers)
    q, k, v = normal(2, 400, depth), normal(2, 400, depth, seed=1), normal(2, 400, features)
    mask = operands(400, 400)[3]
    whole = run(model, q, k, v, mask)
    assert_close(whole, function(q, k, v, mask))
    for end in (129, 160, 256, 287, 400):
        row = np.s_[end - 1 : end]
        part = run(model, q[:, row], k[:, :end].copy(), v[:, :end].copy(), mask[row, :end])
        assert part.tobytes() == whole[:, row].tobytes()


@pytest.mark.parametrize("workers", [1, 2])
def test_heads_that_lie_side_by_side_get_the_same_bits(workers):
    """As in a KV cache that grows in place. From some length on, a tile has all the heads."""

    def function(q, k, v, mask):
        return attention(SPELLINGS["added"])(q, k.transpose(1, 0, 2), v.transpose(1, 0, 2), mask)

    q, k, v = normal(3, 700, 24), normal(700, 3, 24, seed=1), normal(700, 3, 40)
    mask = operands(700, 700)[3]
    with sr.Scheduler(workers) as scheduler:
        specs = (3, "new", 24), ("all", 3, 24), ("all", 3, 40), ("new", "all")
        model = model_of(function, *specs, scheduler=scheduler)
        whole = run(model, q, k, v, mask)
        assert_close(whole, function(q, k, v, mask))
        for start, end in [(129, 130), (383, 385), (509, 512), (699, 700)]:
            part = run(
                model, q[:, start:end].copy(), k[:end], v[:end], mask[start:end, :end].copy()
            )
            assert part.tobytes() == whole[:, start:end].tobytes()


@pytest.mark.parametrize("hidden", [LEAST, -np.inf, -3.0])
def test_masks_of_any_pattern(hidden):
    function, rng = attention(SPELLINGS["added"]), np.random.default_rng(0)
    model, (q, k, v, _) = model_of(function, *SPECS), operands(100, 150)
    for most in (1, 40, 150):
        starts, ends = np.sort(rng.integers(0, most + 1, (2, 100, 1)), 0)  # some rows see nothing
        ends[:48] += 1
        mask = np.where((starts <= np.arange(150)) & (np.arange(150) < ends), 0, hidden).astype("f")
        with np.errstate(invalid="ignore"):
            assert_close(run(model, q, k, v, mask), function(q, k, v, mask))


@pytest.mark.parametrize("name", LOOKALIKES)
def test_no_key_is_skipped_that_has_a_weight(name):
    function, arrays = attention(LOOKALIKES[name]), operands(100, 100)
    with np.errstate(over="ignore"):
        assert_close(run(model_of(function, *SPECS), *arrays), function(*arrays), 1e-4)


def test_the_attention_operator_skips_keys_too():
    q, k, v, mask = operands(100, 100)
    model = model_of(lambda *xs: F.attention(*xs[:3], xs[3] == 0), *SPECS)
    expected = softmax(q @ k.mT / np.sqrt(24) + mask) @ v
    v[:, -1] = np.nan
    assert_close(run(model, q, k, v, mask)[:, :48], expected[:, :48])
