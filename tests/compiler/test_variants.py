"""One plan serves every shape that it can, and none that it cannot."""

import itertools

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.backends.cpu import routines
from serrano_py.compiler import variants
from tests.compiler.checking import assert_close, assert_same, model_of, normal, run, softmax
from tests.onnx_io.families.fused_nodes import grouped
from tests.onnx_io.small_models import onnx_runtime_results


def test_a_new_shape_is_neither_planned_nor_compiled(monkeypatch):
    w = normal(8, 8) / 3

    def network(x, batch, length):
        heads = (x @ w).reshape(batch, length, 2, 4).transpose(0, 2, 1, 3)
        mixed = softmax(heads @ heads.mT) @ heads
        return mixed.transpose(0, 2, 1, 3).reshape(batch, length, 8).mean(1)

    model = model_of(lambda x: network(x, *x.lengths[:2]), ("batch", "length", 8))
    monkeypatch.setattr(variants, "make_plan", lambda *_: pytest.fail("planned again"))
    monkeypatch.setattr(routines, "Library", lambda *_: pytest.fail("compiled again"))
    for batch, length in itertools.product([1, 2, 5], [1, 3, 64, 300]):
        x = normal(batch, length, 8)
        assert_close(run(model, x), network(x, batch, length))


def test_an_axis_that_turns_out_to_be_one_broadcasts():
    model = model_of(lambda a, b: a - b, (None, None), (None, None))
    for shapes in [[(3, 4), (3, 4)], [(1, 4), (3, 1)], [(3, 4), (1, 1)], [(0, 1), (1, 4)]] * 2:
        a, b = (normal(*shape, seed=seed) for seed, shape in enumerate(shapes))
        assert_same(run(model, a, b), a - b)
    with pytest.raises(sr.InputError, match=r"Subtract.*\(3, 4\).*\(2, 4\)"):
        run(model, normal(3, 4), normal(2, 4))


def test_unnamed_axes_are_not_taken_as_equal():
    model = model_of(lambda a, b: F.concat([a, b]).reshape(-1, 1) * b, [None], [None])
    for m, n in [(3, 3), (2, 5), (0, 1), (4, 0)]:
        a, b = normal(m), normal(n, seed=1)
        assert_same(run(model, a, b), np.concatenate([a, b])[:, None] * b)


def test_clamped_and_rounded_sizes_follow_each_run():
    def cuts(x):
        return x[:5], x[-3:], x[2:-2], x[::3], x[7:1:-2], x[:5][1:][::2]

    model = model_of(cuts, ["n"])
    for n in [20, 3, 0, 5, 6, 1, 8, 4, 20]:
        for pair in zip(run(model, normal(n)), cuts(normal(n)), strict=True):
            assert_same(*pair)


def test_more_plans_than_are_kept():
    model = model_of(lambda *xs: sum(xs), *[[None]] * 5)
    for lengths in itertools.product([1, 3], repeat=5):
        arrays = [normal(n, seed=seed) for seed, n in enumerate(lengths)]
        assert_close(run(model, *arrays), sum(arrays))


def test_shapes_that_depend_on_data():
    def network(x):
        kept = x[x[:, 0] > 0] @ normal(4, 3)
        return kept, kept[kept > 0].sum()

    model = model_of(network, (6, 4))
    for x in [normal(6, 4), abs(normal(6, 4)), -abs(normal(6, 4)), normal(6, 4, seed=1)]:
        assert_close(run(model, x), network(x))


def test_settings_that_are_fed():
    model = model_of(lambda x, n: (x.reshape(n) + 1, F.range(n[0])), (12,), np.zeros(2, int))
    for shape in [(3, 4), (2, 6), (12, 1)]:
        assert_close(
            run(model, normal(12), shape), (normal(12).reshape(shape) + 1, range(shape[0]))
        )
    with pytest.raises(sr.InputError, match="Reshape"):
        run(model, normal(12), (5, 5))


def test_a_result_too_large_for_the_machine_is_refused():
    model = model_of(lambda x: x[:, None, None] * x[:, None] * x, ["n"])
    with pytest.raises(sr.InputError, match="memory"):
        run(model, np.zeros(100_000, "float32"))


@pytest.mark.parametrize("cut", [slice(1), slice(-1, None), slice(0, 2, 2), slice(3, None)])
def test_a_slice_that_turns_out_to_be_one_long_broadcasts(cut):
    model = model_of(lambda x: x - x[:, cut], ("m", "n"))
    assert_same(run(model, normal(3, 4)), normal(3, 4) - normal(3, 4)[:, cut])


def test_a_product_of_axes_that_turns_out_to_be_one_broadcasts():
    model = model_of(lambda x, y: x.reshape(-1) - y, ("a", "b"), ["n"])
    for shape in [(2, 3), (1, 1), (6, 1), (1, 1)]:
        assert_same(run(model, normal(*shape), normal(6)), normal(*shape).reshape(-1) - normal(6))


def test_a_rounded_length_that_turns_out_to_be_one_broadcasts():
    model = model_of(lambda x: x[:, -3:-1:2] + x, (2, "n"))
    for n in (2, 33, 3):
        assert_same(run(model, normal(2, n)), normal(2, n)[:, -3:-1:2] + normal(2, n))


def test_a_failed_guard_plans_its_own_segment_and_no_later_one(plans):
    def network(x):
        head = x[:4].sum()  # whose length is a guard
        return x[x > head] * 2

    model = model_of(network, ["n"])
    for n, count in [(9, 2), (2, 3), (4, 3), (3, 3)]:
        x = np.float32([-5, 1, -2, 3, 0, 7, -9, 2, 4][:n])
        assert_same(run(model, x), network(x))
        assert len(plans) == count


def test_later_segments_that_get_other_shapes_are_not_shared():
    def network(x):
        return x[:4] * x[x > 0].sum(), x[x > 0][:, None] + x[:4]

    model = model_of(network, ["n"])
    for n in [9, 2, 3, 6]:
        x = np.arange(n, dtype=np.float32)
        for pair in zip(run(model, x), network(x), strict=True):
            assert_same(*pair)


def test_a_clamp_at_its_very_limit_needs_no_plan_of_its_own(plans):
    model = model_of(lambda x: F.pad(x, [0, 5 - x.lengths[0]]), ["n"])
    for n, count in [(9, 1), (5, 1), (3, 2), (0, 2)]:
        x = normal(n)
        assert_same(run(model, x), np.concatenate([x, np.zeros(5, np.float32)])[:5])
        assert len(plans) == count


def test_the_plan_of_a_load_serves_a_first_prompt_and_the_steps_after_it(plans):
    proto = grouped([5], 2, 3).model
    axes = dict.fromkeys(["x0", "x1", "x2"], (1, "new")) | {"mask": (0, "total")}
    axes |= dict.fromkeys(["x3", "x4"], (2, "past"))
    for value in proto.graph.input:
        if value.name in axes:
            axis, name = axes[value.name]
            value.type.tensor_type.shape.dim[axis].dim_param = name
    model = sr.load(proto)
    for new, past in [(4, 0), (1, 4), (3, 5)]:
        feeds = grouped([new + past], new, past).feeds
        assert_close(model.run(feeds)["y"], onnx_runtime_results(proto, feeds)[0])
    assert len(plans) == 1


def test_seams_at_unrelated_sizes_need_no_plan_for_each_order(monkeypatch):
    def joined(*pieces):
        return np.concatenate(pieces[:3]) + np.concatenate(pieces[3:])

    model = model_of(joined, *[(None, 50)] * 6)
    run(model, *(normal(n, 50) for n in (2, 7, 30, 11, 13, 15)))
    monkeypatch.setattr(variants, "make_plan", lambda *_: pytest.fail("planned again"))
    for lengths in itertools.permutations((2, 7, 30)):
        pieces = [normal(n, 50) for n in (*lengths, 11, 13, 15)]
        assert_same(run(model, *pieces), joined(*pieces))


def test_an_einsum_is_planned_again_only_for_a_much_cheaper_order(monkeypatch):
    def chain(*matrices):
        return np.einsum("ab,bc,cd,de", *matrices, optimize=True)

    def check(*sides):
        matrices = [normal(*shape) / 4 for shape in itertools.pairwise(sides)]
        assert_close(run(model, *matrices), chain(*matrices), 1e-4)

    model, make_plan, made = model_of(chain, *[(None, None)] * 4), variants.make_plan, []
    check(20, 20, 20, 20, 20)
    monkeypatch.setattr(variants, "make_plan", lambda *given: made.append(1) or make_plan(*given))
    for sides in itertools.permutations(range(20, 25)):
        check(*sides)
    assert not made
    check(60, 60, 60, 60, 2)
    assert len(made) == 1
