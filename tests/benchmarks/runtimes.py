"""Each runtime as a function from feeds to a list of outputs, with the same number of threads.

A peer may race in several set-ups. Each is named "peer, set-up", and `timing.at_their_best` keeps
the best of them under the peer's name.
"""

import importlib.util
import itertools
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

import serrano_py as sr
from tests.benchmarks import models

OURS, ORT, OPENVINO, GENAI = "serrano_py", "ONNX Runtime", "OpenVINO", "ONNX Runtime GenAI"
THREADS = sr.default_scheduler().workers


def ours(path, **options):
    model = sr.load(path, **options)
    return lambda feeds: list(model.run(feeds).values())


def onnx_runtime(source, threads=THREADS):
    """The function also takes `RunOptions`, through which another thread can stop it."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return lambda feeds, run_options=None: session.run(None, feeds, run_options)


def stoppable():
    """Options for one run of ONNX Runtime, which ends after its node once `terminate` is set."""
    options = onnxruntime.RunOptions()
    options.log_severity_level = 4
    return options


def save_prepacked(source, target):
    """Have ONNX Runtime save its optimized graph, and its packed weights in a file that it maps."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(target), 4
    configure = options.add_session_config_entry
    configure("session.optimized_model_external_initializers_file_name", f"{target.name}.data")
    configure("session.save_external_prepacked_constant_initializers", "1")
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def onnx_runtime_files(name):
    """Which of these ONNX Runtime runs faster depends on the shape and the processor."""
    files = {ORT: models.path_of(name)}
    if name in models.TRANSFORMERS:
        files[f"{ORT}, fused"] = models.path_of(f"{name}-fused")
    return files


def openvino(path, feeds=None):
    """With `feeds`, compiled for just their shapes. The call after next overwrites a result."""
    if importlib.util.find_spec("openvino_telemetry"):
        raise SystemExit("OpenVINO would report its use. Run: pip uninstall openvino-telemetry")
    import openvino  # noqa: PLC0415

    config = {
        "INFERENCE_NUM_THREADS": THREADS,
        "INFERENCE_PRECISION_HINT": "f32",  # its default is bfloat16 where a processor has that
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,  # or it would pin the thread that the others run on too
    }
    core = openvino.Core()
    model = core.read_model(path)
    if feeds:
        model.reshape({name: list(feed.shape) for name, feed in feeds.items()})
    compiled = core.compile_model(model, "CPU", config)
    # Nothing is copied in or out. Two requests take turns, so that a result can be fed back.
    requests = itertools.cycle([compiled.create_infer_request() for _ in range(2)])
    return lambda feeds: list(
        next(requests).infer(feeds, share_inputs=True, share_outputs=True).to_tuple()
    )


def ours_and_onnx_runtime(name):
    theirs = {set_up: onnx_runtime(path) for set_up, path in onnx_runtime_files(name).items()}
    return {OURS: ours(models.path_of(name)), **theirs}


def all_of(name):
    return ours_and_onnx_runtime(name) | {OPENVINO: openvino(models.path_of(name))}
