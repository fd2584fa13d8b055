"""How long work takes. Every case checks the answers before it times anything."""

import asyncio
import functools
import itertools
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.operators import AddOperator
from tests.benchmarks import models, runtimes
from tests.benchmarks.runtimes import OPENVINO, ORT, OURS, THREADS
from tests.benchmarks.timing import Result, against_limit, at_their_best, bandwidth, fma_peak, race


def check(got, wanted, tolerance=2e-4):
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max(initial=0))


def inference(name, title, shapes, tolerance=2e-4):
    quantized = name.endswith("int8")
    contenders = runtimes.ours_and_onnx_runtime(name)
    for shape in shapes:
        feeds, what = models.feeds_of(name, *shape), f"{title}, {' x '.join(map(str, shape))}"
        if not quantized:
            contenders[OPENVINO] = runtimes.openvino(models.path_of(name), feeds)
        wanted = contenders[ORT](feeds)
        for run in contenders.values():
            check(run(feeds), wanted, tolerance)
        calls = {runtime: functools.partial(run, feeds) for runtime, run in contenders.items()}
        if quantized:
            yield Result(what, "ms", race(calls))
        else:
            yield against_limit(what, calls, fma_peak(), models.flop_of(name, *shape))


def decoding(count=16):
    contenders = runtimes.all_of("gpt2")
    calls = {name: functools.partial(models.decode, run, count) for name, run in contenders.items()}
    assert len({tuple(call()) for call in calls.values()}) == 1
    weights = 4 * (12 * 12 * 768 * 768 + 768 * 50_257)
    yield against_limit(f"GPT-2, decoding {count} tokens", calls, bandwidth(), count * weights)


def new_lengths():
    def on_fresh_lengths(run):
        lengths = itertools.cycle(np.random.default_rng(0).permutation(range(8, 200)))
        return lambda: [run(models.feeds_of("minilm", 1, next(lengths))) for _ in range(16)]

    contenders = runtimes.all_of("minilm")
    calls = {name: on_fresh_lengths(run) for name, run in contenders.items()}
    yield Result("MiniLM, 16 lengths never seen before", "ms", race(calls))


def workers():
    path, feeds = models.path_of("minilm"), models.feeds_of("minilm", 4, 128)
    with sr.Scheduler(workers=1) as scheduler:
        both = {OURS: runtimes.ours(path), "one worker": runtimes.ours(path, scheduler=scheduler)}
        np.testing.assert_equal(*(run(feeds) for run in both.values()))
        times = race({name: functools.partial(run, feeds) for name, run in both.items()})
    yield Result(f"MiniLM, 4 x 128, on {THREADS} workers", "ms", times)


def gradient(shape=(8, 128)):
    import torch  # noqa: PLC0415

    from tests.benchmarks.exports import question_answering  # noqa: PLC0415

    torch.set_num_threads(THREADS)
    network, model = question_answering(attention="sdpa"), sr.load(models.path_of("distilbert"))
    feeds = models.feeds_of("distilbert", *shape)

    def theirs():
        network.zero_grad()
        network(*map(torch.from_numpy, feeds.values())).start_logits.sum().backward()

    theirs()
    name, weight = next(iter(network.named_parameters()))
    check([model.grad(feeds, "start_logits")[1][f"network.{name}"]], [weight.grad.numpy()], 2e-3)
    calls = {OURS: lambda: model.grad(feeds, "start_logits"), "PyTorch": theirs}
    flop = 3 * models.flop_of("distilbert", *shape)
    yield against_limit("DistilBERT forward and backward, 8 x 128", calls, fma_peak(), flop)


def elementwise():
    x = np.random.default_rng(0).standard_normal(1 << 20, np.float32).reshape(1024, -1)

    def compiled(function, **options):
        graph = sr.Graph()
        graph.output("y", function(graph.input("x", x.shape, x.dtype)))
        model = sr.Model(graph, **options)
        return lambda: model.run({"x": x})["y"]

    def chain(x):
        return np.sqrt(1 + x * x) - np.exp(-abs(x)) * np.tanh(2 * x)

    def heavy(x):
        return F.softmax(F.gelu(F.tanh(x)))

    cases = {
        "Ten elementwise operators, 1M": {OURS: compiled(chain), "NumPy": lambda: chain(x)},
        "exp, 1M": {OURS: compiled(np.exp), "NumPy": lambda: np.exp(x)},
        "tanh, GELU and softmax with fast math, 1M": {
            OURS: compiled(heavy, fast_math=True),
            "the default": compiled(heavy),
        },
    }
    for what, calls in cases.items():
        check(*([call()] for call in calls.values()))
        yield Result(what, "ms", race(calls))


def overhead():
    x = np.ones(16, np.float32)
    proto = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> g (float[16] x) => (float[16] y) {y = Add(x, x)}'
    )
    model, theirs = sr.load(proto), runtimes.onnx_runtime(proto.SerializeToString())
    op = AddOperator(input_tensors=[x, x])
    check([model.run({"x": x})["y"], *op.compute()], theirs({"x": x}) * 2)
    for what, call in (("model", lambda: model.run({"x": x})), ("compute()", op.compute)):
        times = race({OURS: call, ORT: lambda: theirs({"x": x})})
        yield Result(f"A tiny {what}", "µs", {name: 1e3 * ms for name, ms in times.items()})

    async def a_hundred(start):
        for _ in range(100):
            await start()

    with asyncio.Runner() as runner:
        starts = {OURS: op.compute_async, "to_thread": lambda: asyncio.to_thread(np.add, x, x)}
        calls = {name: lambda s=s: runner.run(a_hundred(s)) for name, s in starts.items()}
        yield Result("A tiny await", "µs", {name: 10 * ms for name, ms in race(calls).items()})


def short_calls():
    import torch  # noqa: PLC0415

    torch.set_num_threads(THREADS)
    for what, function, shape in [
        ("Adding 100,000 floats", lambda a, b: a + b, (2, 10**5)),
        ("Adding 1M floats", lambda a, b: a + b, (2, 10**6)),
        ("A sum of 4M floats", lambda a: a.sum(), (1, 4 * 10**6)),
    ]:
        arrays, graph = np.random.default_rng(0).random(shape, np.float32), sr.Graph()
        feeds = {f"x{index}": array for index, array in enumerate(arrays)}
        graph.output("y", function(*(graph.input(name, shape[1:]) for name in feeds)))
        ours = functools.partial(sr.Model(graph).run, feeds)
        theirs = functools.partial(function, *torch.from_numpy(arrays))
        check([ours()["y"]], [theirs().numpy()])
        times = race({OURS: ours, "PyTorch": theirs})
        yield Result(what, "µs", {name: 1e3 * ms for name, ms in times.items()})


COLD = """
import os, pickle, sys
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
path, prepacked, threads, feeds = pickle.load(sys.stdin.buffer)
{}
print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1])
"""
SESSION = """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = threads
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{level}
onnxruntime.InferenceSession({file}, options).run(None, feeds)
"""
FIRST_ANSWER = {
    OURS: "import serrano_py; serrano_py.load(path).run(feeds)",
    ORT: SESSION.format(file="path", level="ORT_ENABLE_ALL"),
    f"{ORT}, prepacked": SESSION.format(file="prepacked", level="ORT_DISABLE_ALL"),
}


def cold_starts(name):
    """Each runtime's seconds and peak MiB, once it has kept on disk whatever speeds its start."""
    path, feeds = models.path_of(name), models.feeds_of(name, 1, 32)
    seconds, peaks = {runtime: [] for runtime in FIRST_ANSWER}, {}
    with tempfile.TemporaryDirectory() as folder:
        prepacked = Path(folder, "model.onnx")
        runtimes.save_prepacked(path, prepacked)
        check(runtimes.onnx_runtime(prepacked)(feeds), runtimes.ours(path)(feeds))
        given = pickle.dumps((str(path), str(prepacked), THREADS, feeds))
        for _, (runtime, code) in itertools.product(range(3), FIRST_ANSWER.items()):
            began = time.perf_counter()
            output = subprocess.check_output([sys.executable, "-c", COLD.format(code)], input=given)
            seconds[runtime].append(time.perf_counter() - began)
            peaks[runtime] = int(output) / 1024
    return {runtime: statistics.median(times) for runtime, times in seconds.items()}, peaks


def start():
    """On Linux alone, where a process can read its own peak of memory."""
    for name, title in (("minilm", "MiniLM"), ("gpt2", "GPT-2")) if sys.platform == "linux" else ():
        seconds, peaks = map(at_their_best, cold_starts(name))
        yield Result(f"{title}, process start to first answer", "s", seconds)
        yield Result(f"{title}, peak memory", "MiB", peaks)


CASES = {
    "minilm": lambda: inference("minilm", "MiniLM", [(1, 16), (1, 160), (10, 16), (16, 128)]),
    "distilbert": lambda: inference("distilbert", "DistilBERT", [(1, 38), (1, 384)]),
    "dynamo": lambda: inference("distilbert-dynamo", "DistilBERT by torch.export", [(1, 384)]),
    "prompt": lambda: inference("gpt2", "GPT-2 prompt", [(1, 128)]),
    "resnet50": lambda: inference("resnet50", "ResNet-50", [(1,)]),
    "int8": lambda: inference("minilm-int8", "MiniLM int8", [(1, 128)], tolerance=0.15),
    **{
        f.__name__: f
        for f in (
            decoding,
            new_lengths,
            workers,
            gradient,
            elementwise,
            overhead,
            short_calls,
            start,
        )
    },
}
