"""A model that unpads gives each row what it gives that row alone, and zeros after it."""

import asyncio
import pickle

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.core.dtypes import STRING
from serrano_py.delegates import Profiler
from serrano_py.models import runner
from serrano_py.onnx import InferenceSession
from serrano_py.pool.batching import runs_to_fill

WIDTH = 1024
RNG = np.random.default_rng(0)
TABLE, WEIGHT = (RNG.standard_normal((n, WIDTH), np.float32) / 32 for n in (20, WIDTH))


def encode(table, weight, ids, mask):
    """One layer of attention, for symbols and for arrays."""
    x = table[ids] @ weight
    scores = np.where(mask[:, None] != 0, x @ x.swapaxes(1, 2), -1e9)
    hidden = np.tanh(F.softmax(scores) @ x @ weight)
    return {"hidden": hidden, "first": hidden[:, 0], "turned": hidden[..., 0].T}


def encoder(**more):
    graph = sr.Graph()
    ids, mask = (graph.input(name, ("batch", "length"), "int64") for name in ("ids", "mask"))
    outputs = encode(graph.parameter("table", TABLE), graph.parameter("weight", WEIGHT), ids, mask)
    for name, y in (outputs | {name: f(graph) for name, f in more.items()}).items():
        graph.output(name, y)
    return graph


def feeds_of(*lengths):
    mask = np.arange(max(lengths, default=3) + 1) < np.array(lengths, int)[:, None]
    return {"ids": RNG.integers(0, 20, mask.shape), "mask": mask.astype("int64")}


def expected(feeds):
    kept = np.flip(np.flip(feeds["mask"], 1).cumsum(1), 1) > 0
    want = encode(TABLE, WEIGHT, **feeds)
    masks = {"hidden": kept[..., None], "first": kept[:, :1], "turned": kept.T}
    return {name: y * masks[name] for name, y in want.items()}


def assert_close(got, want):
    assert list(got) == list(want)
    for name, y in want.items():
        np.testing.assert_allclose(got[name], y, atol=1e-5, strict=True)


@pytest.mark.parametrize("lengths", [(5, 1, 9, 0, 9), (0,), (), range(12)])
async def test_rows_are_as_in_the_padded_batch(lengths):
    model, feeds = sr.Model(encoder(), unpad="mask"), feeds_of(*lengths)
    feeds["mask"][:1, 1:2] = 0  # a hole is no padding
    assert_close(model.run(feeds), expected(feeds))
    assert_close(await model.run_async(feeds), expected(feeds))


def test_rows_share_their_products_and_keep_their_bits():
    model, feeds, profiler = sr.Model(encoder(), unpad="mask"), feeds_of(*[20, 30] * 20), Profiler()
    whole = model.run(feeds, delegate=profiler)["hidden"]
    alone = model.run({name: x[2:3, :25] for name, x in feeds.items()})["hidden"]
    assert (whole[2:3, :25] == alone).all()
    assert max(record.batch for record in profiler.records) > 1
    assert len({record.run_id for record in profiler.records}) == 1


def test_padding_is_never_read_and_an_error_in_a_row_is_the_calls():
    model, feeds = sr.Model(encoder(), unpad="mask"), feeds_of(2, 4)
    feeds["ids"][0, 2:] = 999
    assert model.run(feeds)["hidden"].shape == (2, 5, WIDTH)
    feeds["ids"][1, 3] = 999
    with pytest.raises(sr.InputError, match="999"):
        model.run(feeds)
    assert sr.default_scheduler().pending == 0


async def test_it_is_cancelled_as_one_call():
    model = sr.Model(encoder(), unpad="mask")
    model.run(feeds_of(300))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(model.run_async(feeds_of(*[300] * 200), ["first"]), 0.05)
    assert sr.default_scheduler().pending == 0


def test_every_way_to_get_a_model_takes_it_and_a_file_does_not_keep_it(tmp_path):
    model, feeds = sr.Model(encoder(), unpad="mask"), feeds_of(3, 1)
    model.save(path := tmp_path / "model.onnx")
    loaded = sr.load(path, unpad="mask"), asyncio.run(sr.load_async(path, unpad="mask"))
    for each in (
        *loaded,
        pickle.loads(pickle.dumps(model)),
        InferenceSession(path, unpad="mask").model,
    ):
        assert_close(each.run(feeds), expected(feeds))
    assert_close(*model.map([feeds], ["turned"]), {"turned": expected(feeds)["turned"]})
    assert_close(sr.load(path).run(feeds), encode(TABLE, WEIGHT, **feeds))


@pytest.mark.parametrize(
    ("name", "more", "message"),
    [
        ("other", {}, "names no input"),
        (["mask"], {}, "names no input"),
        (
            "text",
            {"y": lambda graph: graph.input("text", ("batch", "length"), STRING)},
            "of numbers",
        ),
        ("mask", {"total": lambda graph: graph["ids"].sum()}, "rows of 'total'"),
        ("mask", {"rest": lambda graph: graph["ids"][:, 1:]}, "rows of 'rest'"),
        ("mask", {"y": lambda graph: graph.input("past", ("batch", "n")) * 2}, "input 'past'"),
        ("fixed", {"y": lambda graph: graph.input("fixed", ("batch", 4)) * 2}, "open batch"),
    ],
)
def test_axes_that_do_not_show_what_to_cut_are_refused(name, more, message):
    with pytest.raises(sr.ModelError, match=message):
        sr.Model(encoder(**more), unpad=name)


def test_what_would_see_the_padding_is_refused():
    model, feeds = sr.Model(encoder(), unpad="mask"), feeds_of(3, 1)
    model.run(feeds)
    with pytest.raises(sr.ModelError, match="gradients: load it without"):
        model.grad(feeds, "first")
    state = sr.State(stateful := elementwise(lambda x: x + 1), {"ids": feeds["ids"]}, {"ids": "y"})
    with pytest.raises(sr.ModelError, match="a state: load it without"):
        stateful.run({"mask": feeds["mask"]}, state=state)
    with pytest.raises(sr.InputError, match="load it without"):
        sr.jit(model.run)(feeds)


def elementwise(function):
    graph = sr.Graph()
    x, _ = (graph.input(name, ("batch", "length"), "int64") for name in ("ids", "mask"))
    graph.output("y", function(x))
    return sr.Model(graph, unpad="mask")


@pytest.mark.parametrize("cut", [np.s_[:4], np.s_[:12], np.s_[::16]])
def test_an_axis_that_only_seemed_fixed_or_the_length_is_refused(cut):
    with pytest.raises(sr.ModelError, match=r"rows of 'y'.*A row of length"):
        elementwise(lambda x: x[:, cut]).run(feeds_of(20, 1))


def test_draws_are_refused_since_all_rows_would_get_the_same():
    def noisy(x):
        return F.random_normal(F.shape(x), graph=x.graph)

    for function in (noisy, lambda x: F.cond(x.sum() > 0, lambda: noisy(x), lambda: noisy(x))):
        with pytest.raises(sr.ModelError, match="random draws"):
            elementwise(function)
    model, feeds = elementwise(lambda x: F.dropout(x.astype("float32"), 0.5)[0]), feeds_of(2, 3)
    assert (model.run(feeds)["y"] == feeds["ids"] * feeds["mask"]).all()
    with pytest.raises(sr.ModelError, match="training"):
        model.run(feeds, training=True)


def test_the_mask_is_needed_even_if_no_output_reads_it():
    model, feeds = sr.Model(encoder(), unpad="mask"), feeds_of(3, 1)
    assert (model.run(feeds, ["ids"])["ids"] == feeds["ids"] * feeds["mask"]).all()
    for outputs in (None, ["ids"]):
        with pytest.raises(sr.InputError, match=r"for the input 'mask'\.$"):
            model.run({"ids": feeds["ids"]}, outputs)


def test_a_large_batch_has_few_rows_under_way(monkeypatch):
    under_way, counts, execute = [], [], runner.execute

    async def counted(run, *arguments, **options):
        under_way.append(None)
        counts.append(len(under_way))
        await run.to_pool()  # behind every row that has been started
        try:
            return await execute(run, *arguments, **options)
        finally:
            under_way.pop()

    model, most = elementwise(lambda x: x + 1), runs_to_fill(sr.default_scheduler().workers)
    feeds = feeds_of(*[3, 0, 1] * 4 * most)
    monkeypatch.setattr(runner, "execute", counted)
    assert (model.run(feeds)["y"] == (feeds["ids"] + 1) * feeds["mask"]).all()
    assert max(counts) <= most
