"""`load(operators=...)`, and a model's metadata."""

import pickle

import anyio
import numpy as np
import onnx
import onnx.parser
import pytest

import serrano_py as sr
from serrano_py import functions as F

X = {"x": [-2.0, 1.0]}


def parsed(body, outputs="float[n] y", functions=""):
    return onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 20, "acme.ai" : 1],'
        ' metadata_props: ["labels" : "a,b"]>'
        f" m (float[n] x) => ({outputs}) {{ {body} }} {functions}"
    )


class Shift(sr.Operator):
    def __init__(self, by):
        super().__init__()
        self.by = by

    def infer(self, x):
        return [x]

    def forward(self, x):
        return [x + self.by]


def test_the_error_for_an_unknown_operator_gives_its_key():
    with pytest.raises(sr.ModelError, match=r"operators=\{'acme.ai::Shift': \.\.\.\}"):
        sr.load(parsed("y = acme.ai.Shift<by = 1.5>(x)"))


def test_an_operators_class_reads_a_node_even_in_a_branch_or_a_function():
    proto = parsed(
        """yes = Constant<value = bool {1}>()
        y = If(yes) <then_branch = a () => (float[n] t) { t = acme.ai.Twice<by = 1.5>(x) },
                     else_branch = b () => (float[n] e) { e = acme.ai.Shift<by = 9.0>(x) }>""",
        functions="""<domain: "acme.ai", opset_import: ["" : 20, "acme.ai" : 1]> Twice<by>(a) => (c)
        { b = acme.ai.Shift<by: float = @by>(a)  c = acme.ai.Shift<by: float = @by>(b) }""",
    )

    async def load():
        return await sr.load_async(proto, operators={"acme.ai::Shift": Shift})

    assert anyio.run(load).run(X)["y"].tolist() == [1, 4]


def test_a_function_gets_plain_attributes_and_none_for_an_absent_input(tmp_path):
    seen = []

    def both(**attributes):
        seen.append(attributes)
        return lambda a, absent, b: (a * b, seen.append(absent), attributes["t"])

    proto = parsed(
        'y, "", z = acme.ai.Both<s = "é", ns = [1, 2], t = float[1] {7}>(x, "", x, "")',
        "float[n] y, float[1] z",
    )
    model = sr.load(proto, operators={"acme.ai::Both": both})
    assert seen == [{"s": "é", "ns": (1, 2), "t": np.float32([7])}, None]
    assert model.grad(X, "y", ["x"])[1]["x"].tolist() == [-4, 2]
    model.save(tmp_path / "m.onnx")
    outputs = sr.load(tmp_path / "m.onnx").run(X)
    assert (outputs["y"].tolist(), outputs["z"].tolist()) == ([4, 1], [7])


@pytest.mark.parametrize("key", ["Relu", "ai.onnx::Relu"])
def test_an_entry_replaces_a_built_in_converter(key):
    model = sr.load(parsed("y = Relu(x)"), operators={key: lambda: F.abs})
    assert model.run(X)["y"].tolist() == [2, 1]
    assert sr.load(parsed("y = Relu(x)")).run(X)["y"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("operators", "error", "words"),
    [
        ([Shift], sr.InputError, "must map names"),
        ({Shift: Shift}, sr.InputError, "like 'my.domain::Blur'"),
        ({"acme.ai::Shift": Shift(1)}, sr.InputError, "as an operator's class does"),
        ({"acme.ai::Shift": lambda: F.abs}, sr.ModelError, r"cannot take the attributes \['by'\]"),
        ({"acme.ai::Shift": lambda by: by}, sr.ModelError, "returned 1.5"),
        ({"acme.ai::Shift": lambda by: lambda a, b: a}, sr.ModelError, "cannot take 1 input:"),
        ({"acme.ai::Shift": lambda by: lambda a: None}, sr.ModelError, "its output 0"),
        ({"acme.ai::Shift": lambda by: by // 0}, ZeroDivisionError, "zero"),
    ],
)
def test_a_bad_entry_is_a_clear_error(operators, error, words):
    with pytest.raises(error, match=words):
        sr.load(parsed("y = acme.ai.Shift<by = 1.5>(x)"), operators=operators)


def test_metadata_is_the_files_and_is_saved_as_it_then_is(tmp_path):
    model = sr.load(parsed("y = Relu(x)"))
    assert model.metadata == {"labels": "a,b"}
    model.metadata["epoch"] = "3"
    model.save(path := tmp_path / "m.onnx")
    expected = {"labels": "a,b", "epoch": "3"}
    assert {e.key: e.value for e in onnx.load(path).metadata_props}.items() > expected.items()
    for twin in (sr.load(path), sr.Model(model.graph), pickle.loads(pickle.dumps(model))):
        assert twin.metadata == expected
    model.metadata["epoch"] = 4
    with pytest.raises(sr.InputError, match="cannot map 'epoch' to 4"):
        model.save(path)
