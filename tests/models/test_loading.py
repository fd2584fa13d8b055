"""A load says how far it has come, and holds each weight only once."""

import asyncio
import io
import os
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.delegates import Progress
from tests.compiler.checking import assert_close, normal


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    graph, path = sr.Graph(), tmp_path_factory.mktemp("loading") / "layers.onnx"
    x = graph.input("x", ("n", 768))
    for layer in range(12):
        x = np.tanh(x @ graph.parameter(f"w{layer}", normal(768, 768, seed=layer) / 28))
    graph.output("y", x)
    graph.parameter("unused", np.ones(3))
    sr.Model(graph).save(path)
    return path


class Watcher:
    def __init__(self):
        self.fractions, self.threads = [], set()

    def load_did_progress(self, fraction):
        self.fractions.append(fraction)
        self.threads.add(threading.get_ident())


class AsyncWatcher(Watcher):
    async def load_did_progress(self, fraction):
        await asyncio.sleep(0)
        super().load_did_progress(fraction)


def load_in_a_loop(*arguments, **options):
    return asyncio.run(sr.load_async(*arguments, **options))


@pytest.mark.parametrize(
    ("load", "kind"),
    [(sr.load, Watcher), (load_in_a_loop, Watcher), (load_in_a_loop, AsyncWatcher)],
)
def test_progress_rises_to_one_on_the_callers_thread(path, load, kind):
    model = load(path, delegate=(watcher := kind()))
    fractions = list(watcher.fractions)
    assert fractions == sorted(set(fractions))
    assert (fractions[0], fractions[-1]) == (0, 1)
    assert max(np.diff(fractions)) < 0.2
    assert watcher.threads == {threading.get_ident()}
    model(x=normal(1, 768))
    assert watcher.fractions == fractions


def test_a_sync_load_refuses_to_await(path):
    with pytest.raises(sr.InputError, match="load_did_progress is an async def"):
        sr.load(path, delegate=AsyncWatcher())


@pytest.mark.parametrize("load", [sr.load, load_in_a_loop])
@pytest.mark.parametrize("after", [0.1, 0.3, 0.8])
def test_a_delegates_error_ends_the_load_as_itself(path, load, after):
    class Failing:
        def load_did_progress(self, fraction):
            if fraction > after:
                raise sr.InputError("mine")

    with pytest.raises(sr.InputError, match=r"^mine$"):
        load(path, delegate=Failing())
    assert not [each for each in threading.enumerate() if "packing" in each.name]


def test_progress_shows_a_load(path):
    sr.load(path, delegate=Progress(file=(file := io.StringIO())))
    assert file.getvalue().startswith("Loading: 100%")


def test_weights_are_packed_as_they_are_read_and_then_need_no_file(path, tmp_path, three_workers):
    (own := tmp_path / "copy.onnx").write_bytes(path.read_bytes())
    tracemalloc.start()
    try:
        model = sr.load(own, scheduler=three_workers)
        assert tracemalloc.get_traced_memory()[1] < 1.5 * path.stat().st_size
    finally:
        tracemalloc.stop()
    own.write_bytes(b"")
    x = expected = normal(2, 768)
    for layer in range(12):
        expected = np.tanh(expected @ (normal(768, 768, seed=layer) / 28))
    assert_close(model(x=x)["y"], expected, 1e-4)
    assert model.parameters["unused"].tolist() == [1, 1, 1]
    assert model.parameters["w3"].tobytes() == (normal(768, 768, seed=3) / 28).tobytes()


def test_what_a_delegate_or_a_converter_compiles_is_no_part_of_the_load(path):
    class Computing(Watcher):
        def load_did_progress(self, fraction):
            super().load_did_progress(fraction)
            F.relu(normal(3, 101 + len(self.fractions)))

    def tanh():
        F.relu(normal(3, 100))
        return np.tanh

    sr.load(path, delegate=(plain := Watcher()))
    sr.load(path, operators={"Tanh": tanh}, delegate=(busy := Computing()))
    assert busy.fractions == plain.fractions


def test_a_file_that_is_cut_short_during_the_load(path, tmp_path):
    class Cutting:
        def load_did_progress(self, fraction):
            if fraction > 0.3:
                os.truncate(own, 1000)

    (own := tmp_path / "copy.onnx").write_bytes(path.read_bytes())
    with pytest.raises(sr.ModelError, match=r"copy\.onnx: it changed while it was being read"):
        sr.load(own, delegate=Cutting())


def test_a_thread_that_outlives_the_main_one_can_load(path):
    code = f"""
import threading
def serve():
    threading.main_thread().join()
    import serrano_py as sr
    print(sr.load({str(path)!r}, scheduler=sr.Scheduler(workers=2)))
threading.Thread(target=serve).start()
"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert ended.stdout.startswith("<Model"), ended.stderr
