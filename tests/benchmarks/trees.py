"""Boosted trees, against ONNX Runtime and XGBoost's own predictor.

Each peer is timed with one thread and with all, and has the better time. Every call gets other
rows.
"""

import itertools

import numpy as np
import onnxruntime

import serrano_py as sr
from tests.benchmarks.functions import duration
from tests.benchmarks.runtimes import ORT, OURS, THREADS
from tests.benchmarks.timing import race

XGBOOST, FEATURES, ROWS = "XGBoost", 40, (1, 32, 4096)
#: The settings of each model, and its number of classes. A regression has none.
MODELS = {
    "A regression, 400 trees of depth 6": ({"n_estimators": 400, "max_depth": 6}, 0),
    "5 classes, 500 trees of depth 4": ({"n_estimators": 100, "max_depth": 4}, 5),
    "A regression, 60 trees of depth 14": ({"n_estimators": 60, "max_depth": 14}, 0),
}


def samples(count, rng):
    x = rng.standard_normal((count, FEATURES), np.float32)
    y = np.cos(x[:, :8]).prod(1) + np.tanh(x @ np.linspace(-1, 1, FEATURES))
    return np.where(rng.random(x.shape) < 0.03, np.float32("nan"), x), y


def predictors(settings, classes, rng):
    """Functions from rows to scores, by "runtime, set-up"."""
    import onnxmltools  # noqa: PLC0415
    import xgboost  # noqa: PLC0415
    from onnxmltools.convert.common.data_types import FloatTensorType  # noqa: PLC0415

    x, y = samples(20_000, rng)
    kind = xgboost.XGBClassifier if classes else xgboost.XGBRegressor
    y = y.argsort().argsort() * classes // len(y) if classes else y
    trained, types = kind(**settings).fit(x, y), [("x", FloatTensorType([None, FEATURES]))]
    source = onnxmltools.convert_xgboost(trained, initial_types=types).SerializeToString()
    model = sr.load(source)
    found = {OURS: lambda x: [*model.run({"x": x}).values()][-1]}
    for threads in {1, THREADS}:
        options, booster = onnxruntime.SessionOptions(), trained.get_booster().copy()
        options.intra_op_num_threads = threads
        booster.set_param("nthread", threads)
        session = onnxruntime.InferenceSession(source, options)
        found[f"{ORT}, {threads}"] = lambda x, session=session: session.run(None, {"x": x})[-1]
        found[f"{XGBOOST}, {threads}"] = booster.inplace_predict
    return found


def table():
    lines = [f"| Model | Rows | {OURS} | {ORT} | Ratio | {XGBOOST} | Ratio |", "| --- " * 7 + "|"]
    rng = np.random.default_rng(0)
    for title, model in MODELS.items():
        each, x = predictors(*model, rng), samples(ROWS[-1], rng)[0]
        got, want = each[OURS](x), each[f"{XGBOOST}, 1"](x)
        np.testing.assert_allclose(got.reshape(want.shape), want, atol=1e-4)
        for rows in ROWS:
            batches = itertools.cycle(np.split(x, len(x) // rows))
            calls = {name: lambda f=f, xs=batches: f(next(xs)) for name, f in each.items()}
            times = race(calls, rounds=3, seconds=0.08)
            cells = [title * (rows == ROWS[0]), f"{rows:,}", duration(times[OURS])]
            for peer in (ORT, XGBOOST):
                cells += [duration(times[peer]), f"{times[OURS] / times[peer]:.2f}"]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
