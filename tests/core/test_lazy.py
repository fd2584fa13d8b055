"""Each script runs in a process of its own, in which nothing has been imported yet."""

import ast
import importlib
import inspect
import os
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest

import serrano_py as sr

LAZY_PACKAGES = [
    "serrano_py",
    "serrano_py.backends.cuda",
    "serrano_py.onnx_io",
    "serrano_py.onnx_io.families",
    "serrano_py.operators",
]
PRELUDE = "import os, sys, threading\nimport numpy as np\nimport serrano_py as sr\n"


def printed(script, *arguments):
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert not done.returncode and not done.stderr, done.stderr
    return done.stdout.strip()


def saved(folder, text):
    header = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
    onnx.save(onnx.parser.parse_model(header + text), folder / "model.onnx")
    return folder / "model.onnx"


@pytest.mark.parametrize("name", LAZY_PACKAGES)
def test_a_package_has_all_that_it_declares_and_declares_only_its_own(name):
    package = importlib.import_module(name)
    (block,) = (x for x in ast.parse(inspect.getsource(package)).body if isinstance(x, ast.If))
    for statement in block.body:
        assert f"{statement.module}.".startswith(f"{name}.")
        for alias in statement.names:
            assert alias.asname in (None, alias.name) and alias.name in dir(package)
            source = importlib.import_module(statement.module)
            assert getattr(package, alias.name) is getattr(source, alias.name)
    with pytest.raises(AttributeError, match=f"module '{name}' has no attribute 'absent'"):
        _ = package.absent


def test_loading_and_running_a_plain_model_imports_only_what_that_needs(tmp_path):
    path = saved(
        tmp_path,
        """g (float[n, 64] x, float[64, 64] w, float[64] s) => (float[n, 64] y) {
            a = MatMul(x, w)  b = LayerNormalization(a, s)  c = Erf(b)  y = Softmax(c) }""",
    )
    script = """
shapes = {"x": (5, 64), "w": (64, 64), "s": 64}
sr.load(sys.argv[1]).run({name: np.ones(shape, np.float32) for name, shape in shapes.items()})
print(*sys.modules)
"""
    unwanted = """backends.cuda.backend functions generation graph.vectorizing onnx_io.contrib
        onnx_io.exporting onnx_io.families.trees onnx_io.names operators.recurrent staging
        tracing.control""".split()  # noqa: SIM905
    unwanted = {f"serrano_py.{name}" for name in unwanted}
    assert not unwanted.intersection(printed(script, path).split())
    assert all(map(importlib.util.find_spec, unwanted))


def test_first_awaited_calls_import_nothing_on_the_event_loop(tmp_path):
    path = saved(
        tmp_path,
        """g (float[n, 8] x) => (float[n, 8] y) {
            zero = Constant<value_int = 0>()  a = CumSum(x, zero)  y = com.microsoft.Gelu(a) }""",
    )
    script = """
import asyncio
from serrano_py.operators import ArgMaxOperator, ConvOperator2D, TopKOperator

x, image = np.ones((3, 8), np.float32), np.ones((1, 1, 4, 4), np.float32)
function, on_loop = sr.jit(np.fft.rfft), []

def watch(event, arguments):
    if event == "exec" and threading.current_thread() is threading.main_thread():
        on_loop.append(arguments[0].co_filename)

async def main():
    await TopKOperator(2, input_tensors=[x]).compute_async()
    await ArgMaxOperator(input_tensors=[x]).compute_async()
    await ConvOperator2D(1, 1, input_tensors=[image, image[..., :1, :1]]).grad_compute_async()
    await function.run_async(x)
    model = await sr.load_async(sys.argv[1])
    await model.run_async({"x": x})
    await model.grad_async({"x": x}, of="y", wrt=["x"])

sys.addaudithook(watch)
asyncio.run(main())
print([name for name in on_loop if name.startswith(sr.__path__[0])])
"""
    assert printed(script, path) == "[]"


@pytest.mark.parametrize("name", ["functions", "numpy", "operators", "training"])
def test_a_public_module_takes_no_import_lock_while_it_is_imported(name):
    """It would wait for a thread which holds that lock and waits for this module."""
    script = """
import importlib
sr.core.lazy.IMPORT_LOCK = None
importlib.import_module(f"serrano_py.{sys.argv[1]}")
"""
    printed(script, name)


def test_threads_may_all_be_the_first(tmp_path):
    path = saved(tmp_path, "g (float[2] x) => (float[2] y) { y = com.microsoft.Gelu(x) }")
    script = """
from concurrent.futures import ThreadPoolExecutor
sys.setswitchinterval(1e-5)
x, barrier = np.float32([0, 10]), threading.Barrier(8)
work = [
    lambda: sr.load(sys.argv[1]).run({"x": x})["y"],
    lambda: sr.jit(np.sort)(x),
    lambda: sr.functions.relu(x),
    lambda: sr.operators.AbsOperator()(x),
]
def call(function):
    barrier.wait()
    return function().tolist()
print(all(y == [0, 10] for y in ThreadPoolExecutor(8).map(call, work * 2)))
"""
    assert printed(script, path) == "True"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_waits_for_an_import_that_is_under_way():
    script = """
importing, forking = threading.Event(), threading.Event()

def watch(event, arguments):
    if event == "import" and arguments[0] == "serrano_py.staging.cache":
        importing.set()
        forking.wait()
        sr.scalar.expression.constant(12345, np.dtype("int32"))  # needs a lock that a fork takes

sys.addaudithook(watch)
os.register_at_fork(before=forking.set)
threading.Thread(target=lambda: sr.jit).start()
importing.wait()
if os.fork() == 0:
    import signal
    signal.alarm(60)
    os._exit(int(sr.jit(np.square)(np.float32([3]))[0]))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert printed(script) == "9"


def test_a_name_may_be_first_used_in_a_trace():
    script = """
@sr.jit
def slope(x):
    return sr.grad(lambda x: sr.operators.SquareOperator()(sr.functions.relu(x)))(x)
print(slope(np.float32([-1, 3])))
"""
    assert printed(script) == "[0. 6.]"


def test_a_process_that_has_read_no_file_runs_and_saves_a_pickled_contrib_node(tmp_path):
    path = saved(tmp_path, "g (float[2] x) => (float[2] y) { y = com.microsoft.Gelu(x) }")
    (tmp_path / "pickled").write_bytes(pickle.dumps(sr.load(path)))
    script = """
import pathlib, pickle
model = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
print(model.run({"x": np.float32([0, 10])})["y"].tolist())
model.save(sys.argv[2])
"""
    assert printed(script, tmp_path / "pickled", tmp_path / "again.onnx") == "[0.0, 10.0]"
    y = sr.load(tmp_path / "again.onnx").run({"x": np.float32([0, 10])})["y"]
    np.testing.assert_allclose(y, [0, 10])


def test_a_process_that_has_read_no_file_saves_an_operator_of_any_family(tmp_path):
    script = """
graph = sr.Graph()
graph.output("y", np.argmax(graph.input("x", (3,))))
sr.Model(graph).save(sys.argv[1])
"""
    printed(script, tmp_path / "model.onnx")
    assert sr.load(tmp_path / "model.onnx").run({"x": np.float32([1, 5, 2])})["y"] == 1
