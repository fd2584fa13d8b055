"""Each runtime as a function from feeds to a list of outputs, with the same number of threads."""

import importlib.util
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

import serrano_py as sr

OURS, ORT, OPENVINO, GENAI = "serrano_py", "ONNX Runtime", "OpenVINO", "ONNX Runtime GenAI"
THREADS = sr.default_scheduler().workers


def ours(path, **options):
    model = sr.load(path, **options)
    return lambda feeds: list(model.run(feeds).values())


def onnx_runtime(source, threads=THREADS):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.x64quantprecision", "1")  # its exact int8 sums
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)


def openvino(path):
    if importlib.util.find_spec("openvino_telemetry"):
        raise SystemExit("OpenVINO would report its use. Run: pip uninstall openvino-telemetry")
    import openvino  # noqa: PLC0415

    config = {
        "INFERENCE_NUM_THREADS": THREADS,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,  # or it would pin the thread that the others run on too
    }
    request = openvino.Core().compile_model(str(path), "CPU", config).create_infer_request()
    return lambda feeds: list(request.infer(feeds).to_tuple())


def all_of(path, with_openvino=True):
    runtimes = {OURS: ours(path), ORT: onnx_runtime(str(path))}
    return runtimes | {OPENVINO: openvino(path)} if with_openvino else runtimes
