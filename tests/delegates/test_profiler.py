import asyncio
import io
import itertools
import json
import sys
from types import SimpleNamespace

import matplotlib
import pytest
from matplotlib import pyplot

import serrano_py as sr
from serrano_py.delegates import Profiler
from serrano_py.runs.records import AWAITED, ThreadPart
from tests.scenes import FEEDS, Log, branching_model, model_doing, raising

AWKWARD = '_$\\frac{$ "a"\n\x1b[2J'


def profiled(*steps, **options):
    """Each step is a kind, a label, a thread, and its start and end in milliseconds."""
    records = [
        sr.StepRecord(1, label, kind, (label,), thread, 5 + start / 1e3, 5 + end / 1e3)
        for kind, label, thread, start, end in steps
    ]
    profiler = Profiler(**options)
    profiler.run_did_end(SimpleNamespace(records=records))
    return profiler


@pytest.fixture
def profiler():
    return profiled(
        ("MatMul", "first", 70, 0, 4),
        ("Add", "sum", 70, 3, 4),  # while another thread finishes the first
        ("MatMul", "second", 80, 4, 6),
        (AWKWARD, AWKWARD, 70, 6, 9),
    )


@pytest.fixture(autouse=True)
def no_windows():
    matplotlib.use("agg")
    yield
    pyplot.close("all")


async def test_it_collects_concurrent_runs_and_the_finished_steps_of_failed_ones():
    profiler, logs = Profiler(), [Log() for _ in range(8)]
    model = branching_model(optimize=False, delegate=profiler)
    await asyncio.gather(*(model.run_async(FEEDS, delegate=log.delegate) for log in logs))
    assert sorted(profiler.records) == sorted(r for log in logs for r in log.run.records)
    profiler.clear()
    with pytest.raises(KeyError):
        model_doing(int, raising(KeyError())).run(FEEDS, delegate=profiler)
    assert len(profiler.records) == 1


def test_only_the_latest_records_are_kept():
    profiler = profiled(*[("Add", str(i), 1, i, i + 1) for i in range(10)], max_records=3)
    assert [record.label for record in profiler.records] == ["7", "8", "9"]


def test_table(profiler):
    _, first, awkward, last = profiler.table().splitlines()
    assert first.split() == ["MatMul", "2", "6.00", "3.000", "60.0%"]
    assert last.split() == ["Add", "1", "1.00", "1.000", "10.0%"]
    assert awkward.isprintable() and "\\x1b" in awkward
    _, first, rest = profiler.table(by="label", top=1).splitlines()
    assert first.split()[:3] == ["first", "1", "4.00"]
    assert rest.split() == ["(3", "more)", "3", "6.00", "2.000", "60.0%"]


def test_bad_arguments(profiler):
    for mistake in (lambda: profiler.table("thread"), lambda: profiler.table(top=-1)):
        with pytest.raises(sr.InputError):
            mistake()
    with pytest.raises(sr.InputError, match="max_records"):
        Profiler(0)


def test_the_trace_has_complete_events_in_microseconds_on_named_lanes(profiler, tmp_path):
    profiler.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    steps = sorted((e for e in events if e["ph"] == "X"), key=lambda e: e["ts"])
    assert [(e["name"], names[e["tid"]], round(e["ts"] - 5e6), round(e["dur"])) for e in steps] == [
        ("first", "thread 1", 0, 4000),
        ("sum", "thread 1 (2)", 3000, 1000),
        ("second", "thread 2", 4000, 2000),
        (AWKWARD, "thread 1", 6000, 3000),
    ]


def test_no_two_steps_of_a_real_trace_overlap_in_a_lane(tmp_path):
    profiler = Profiler()
    with sr.Scheduler(workers=3) as scheduler:
        model = branching_model(8, optimize=False, scheduler=scheduler)
        model.run({"x": FEEDS["x"].repeat(50_000, 0)}, delegate=profiler)
    profiler.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    steps = sorted((e["tid"], e["ts"], e["dur"]) for e in events if e["ph"] == "X")
    assert {e["name"] for e in events if e["ph"] == "X"} == {r.label for r in profiler.records}
    assert len(steps) >= len(profiler.records) > 20 and len({lane for lane, *_ in steps}) <= 3
    busy = sum(record.busy for record in profiler.records)
    assert sum(length for *_, length in steps) == pytest.approx(busy * 1e6, rel=1e-3)
    for (lane, start, length), (next_lane, next_start, _) in itertools.pairwise(steps):
        assert lane != next_lane or start + length <= next_start + 1e-3


def test_plot(profiler):
    figure = profiler.plot()
    figure.savefig(io.BytesIO(), format="png")  # which fails if a name is read as maths
    (axes,), (legend,) = figure.axes, figure.legends
    assert [t.get_text() for t in axes.get_yticklabels()] == [
        "thread 1",
        "thread 1 (2)",
        "thread 2",
    ]
    assert [t.get_text()[:7] for t in legend.get_texts()] == ["MatMul", "_$\\frac", "Add"]
    bars = [path.get_extents() for path in axes.collections[0].get_paths()]
    assert [x for bar in bars for x in bar.intervalx] == pytest.approx([0, 4, 6, 9])


def test_rare_kinds_share_a_colour():
    figure = profiled(*[(f"Kind{i}", "", 1, 0, 20 - i) for i in range(12)]).plot()
    names = [text.get_text() for text in figure.legends[0].get_texts()]
    assert names == [*(f"Kind{i}" for i in range(9)), "others"]


def test_an_empty_profile(tmp_path):
    profiler = Profiler()
    profiler.save_trace(tmp_path / "trace.json")
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"] == []
    assert len(profiler.table().splitlines()) == 1 and not profiler.plot().axes[0].collections


def test_without_matplotlib_the_error_names_the_extra(profiler, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"serrano_py\[plot\]"):
        profiler.plot()


def test_a_shared_step_is_counted_and_drawn_once(tmp_path):
    profiler = Profiler()
    for run in range(4):
        shared = sr.StepRecord(run, "product", "MatMul", (), 7, 1.000, 1.008, batch=4)
        own = sr.StepRecord(run, "norm", "LayerNorm", (), 7, 1.008 + run / 2e3, 1.0085 + run / 2e3)
        profiler.run_did_end(SimpleNamespace(records=[shared, own]))
    head, first, second = (line.split() for line in profiler.table().splitlines())
    assert head[-1] == "batch"
    assert first == ["MatMul", "4", "8.00", "2.000", "80.0%", "4.0"] and second[-1] == "1.0"
    profiler.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["args"]["batch"] for event in events if event["ph"] == "X"] == [4, 1, 1, 1, 1]
    assert [text.get_text() for text in profiler.plot().axes[0].texts] == [" 4 runs"]


def test_steps_rank_by_busy_time_and_a_break_in_one_is_left_out_of_its_bars(tmp_path):
    def record(kind, *parts):
        parts = [ThreadPart(*part) for part in parts]
        start, end = min(part.start for part in parts), max(part.end for part in parts)
        busy = sum(part.busy for part in parts)
        return sr.StepRecord(1, kind, kind, (), 7, start, end, busy=busy, _parts=parts)

    records = [record("Slow", (7, 0, 6, 2)), record("Wide", (7, 1, 5, 4), (8, 2, 4, 2))]
    (profiler := Profiler()).run_did_end(SimpleNamespace(records=records))
    assert [line.split()[::4] for line in profiler.table().splitlines()[1:]] == [
        ["Wide", "75.0%"],
        ["Slow", "25.0%"],
    ]
    profiler.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(e["tid"], e["name"], e["ts"], e["dur"]) for e in events if e["ph"] == "X"] == [
        (1, "Slow", 0, 1e6),
        (1, "Wide", 1e6, 4e6),
        (1, "Slow", 5e6, 1e6),
        (2, "Wide", 2e6, 2e6),
    ]


def test_the_time_for_which_operators_were_awaited_follows_the_table():
    profiler = profiled(
        ("Add", "a", 1, 0, 9), ("Lookup", "b", AWAITED, 0, 2), ("Lookup", "c", AWAITED, 1, 4)
    )
    assert profiler.table(top=1).endswith("\nLookup was awaited for 5.00 ms, on no thread.")
