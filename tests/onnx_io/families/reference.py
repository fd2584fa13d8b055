"""The table in docs/onnx.md, by running each operator.

Write it with `python -m tests.onnx_io.families.reference`.
"""

import functools
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import serrano_py as sr
from serrano_py.core import inference
from serrano_py.core.lazy import import_all
from serrano_py.executor.shortcuts import Shortcuts
from serrano_py.graph.control import ControlFlow
from serrano_py.onnx_io import families
from serrano_py.onnx_io.nodes import CONVERTERS
from serrano_py.onnx_io.support import OLDEST_OPSET, is_supported
from tests.onnx_io.families import nodes
from tests.onnx_io.families.nodes import IMAGES, Case, X

PAGE = Path(__file__).parents[3] / "docs" / "onnx.md"
HEADING = "## Operators\n"
NEWEST = onnx.defs.onnx_opset_version()
VERSION = f"onnx {'.'.join(onnx.__version__.split('.')[:2])}"

#: For the operators that ONNX's suite has no case of by themselves.
EXTRA_CASES = [
    Case("GlobalLpPool", 7, IMAGES),
    Case("Multinomial", 7, X[0]),
    Case("RandomNormal", 7, shape=[2]),
    Case("RandomNormalLike", 7, X),
    Case("RandomUniform", 7, shape=[2]),
    Case("RandomUniformLike", 7, X),
]
#: Operators all of whose inputs say what shape to make, and so are constants in most models.
MAKERS = ("ConstantOfShape", "Range", "Window", "MelWeightMatrix")
#: What these run on and whether they have a gradient is not a property of one node.
STRUCTURAL = ("If", "Loop", "Scan", "Sequence", "Optional")
FORMS = {
    "kernel": "Run on kernels",
    "NumPy": "Call NumPy",
    "Python": "Are branches, loops or containers",
    "constant": "Are computed from constants and shapes",
}


def numpy_forms(model, feeds):
    """The operators whose NumPy form a run calls, once all that is constant has been computed."""
    model.run(feeds)
    with (
        mock.patch.object(Shortcuts, "find", return_value=None),  # which calls them by another way
        mock.patch.object(inference, "forward", wraps=inference.forward) as forward,
    ):
        model.run(feeds)
    return [call.args[0]._operator_kind for call in forward.call_args_list]


@functools.cache
def node_cases():
    with warnings.catch_warnings(action="ignore"):  # some cases overflow on purpose
        return load_model_tests(kind="node")


def with_constant_settings(case):
    """The model and the feeds of one of ONNX's cases, with its settings as initializers."""
    model, feeds = onnx.ModelProto.FromString(case.model.SerializeToString()), {}
    (node,) = model.graph.node
    import_all(families)
    converter = CONVERTERS.get(("", node.op_type))
    for value, given in zip(model.graph.input, case.data_sets[0][0], strict=True):
        x = onnx.numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else given
        index = list(node.input).index(value.name)
        if (
            node.op_type.endswith(MAKERS)
            or (index > 0 and x.dtype == np.int64 and x.ndim < 2)
            or (index > 0 and x.dtype == np.int32 and x.ndim == 0)
            or (index > 0 and converter and index in converter.constant_inputs)
        ):
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(x), value.name))
        else:
            feeds[value.name] = np.asarray(x)
    fed = [value for value in model.graph.input if value.name in feeds]
    model.graph.ClearField("input")
    model.graph.input.extend(fed)
    return model, feeds


def example(op_type):
    """A model of that one operator and its feeds, in float32 if there is such a case."""

    def is_exotic(case):
        types = [x.type.tensor_type.elem_type for x in case.model.graph.input[:1]]
        types += [case.model.graph.output[0].type.tensor_type.elem_type]
        settings = len(case.model.graph.node[0].attribute)
        names = list(map(onnx.TensorProto.DataType.Name, types))
        return [name != "FLOAT" for name in names], names[-1] not in ("DOUBLE", "UINT8"), settings

    found = [c for c in node_cases() if [n.op_type for n in c.model.graph.node] == [op_type]]
    if found:
        return with_constant_settings(min(found, key=is_exotic))
    case = next(case for case in [*EXTRA_CASES, *nodes.CASES] if case.op_type == op_type)
    return case.model, case.feeds


def gradient_of(model, feeds):
    name, output = next(iter(model.outputs.items()))
    floats = [name for name, x in feeds.items() if x.dtype.kind == "f"]
    if output.dtype.kind != "f" or not floats:
        return ""
    try:
        model.grad(feeds, name, floats[:1])
    except sr.ModelError:
        return "no"
    return "yes"


def behaviour(op_type):
    """What it runs on, and "no" if it should have a gradient and has none."""
    if any(word in op_type for word in STRUCTURAL) and op_type != "ReverseSequence":
        return "Python", ""
    proto, feeds = example(op_type)
    model = sr.load(proto)
    form = "NumPy" if numpy_forms(model, feeds) else "kernel"
    if any(isinstance(each.operator, ControlFlow) for each in model.graph.operations):
        form = "Python"
    if not feeds and not op_type.startswith("Random"):
        form = "constant"
    return form, gradient_of(model, feeds)


def table():
    names = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})
    opsets = range(OLDEST_OPSET, NEWEST + 1)
    loaded = [name for name in names if any(is_supported(("", name), v) for v in opsets)]
    behaviours = {name: behaviour(name) for name in loaded}
    rows = {
        title: [name for name in loaded if behaviours[name][0] == form]
        for form, title in FORMS.items()
    }
    rows["Have no gradient"] = [name for name in loaded if behaviours[name][1] == "no"]
    rows["Are refused"] = [name for name in names if name not in loaded]
    return "\n".join(
        [
            HEADING,
            f"Generated with {VERSION} by `python -m tests.onnx_io.families.reference`,"
            " which runs one node of each in float32, with constant settings.\n",
            "| These | Operators |",
            "| --- | --- |",
            *(f"| {title} | {', '.join(members)} |" for title, members in rows.items()),
            "",
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text("utf-8").partition(HEADING)[0] + table(), "utf-8")
