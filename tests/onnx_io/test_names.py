"""Every name in the file format is held in place by a file that uses it.

Commit 9fc1efc saved `operators.onnx`, whose nodes read constants. It also described the nodes in
`nodes.onnx`, which only `export_proto` writes so. Beside each file are the results of that commit.
"""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import pytest

import serrano_py as sr
from serrano_py import operators
from serrano_py.core import settings
from serrano_py.onnx_io import descriptions
from serrano_py.onnx_io.names import NAMES, OPERATORS

SAVED = Path(__file__).parent / "saved"
FILES = [path for path in sorted(SAVED.glob("v*/*.onnx")) if path.with_suffix(".npz").exists()]
#: Branches and loops are saved as ONNX's, with subgraphs, and so are the operators on strings and
#: maps. The rest hold Python or belong to plans.
NEVER_DESCRIBED = {
    "AwaitedBackward",
    "AllowInt8Activations",
    "UnpackBits",
    "HeldBytes",
    "If",
    "Loop",
    "Scan",
    "Deferred",
    "Built",
    "Edge",
    "Backward",
    "Assert",
    "Sizes",
    "Scatter",
    "Sort",
    "ByteMatMul",
    "ByteCorrelate",
    "RoundRows",
    "Interleaved",
    "Planar",
    "FromPlanes",
    "Strided",
    "StringCast",
    "StringEqual",
    "StringWhere",
    "StringConcat",
    "StringLookup",
    "StringNormalizer",
    "StringSplit",
    "RegexFullMatch",
    "Tokenizer",
    "TextVectorizer",
    "MurmurHash3",
    "CastMap",
    "DictVectorizer",
    "ZipMap",
}


@pytest.fixture(scope="module")
def used():
    """The settings that the files give each operator, and the primitives in their formulas."""
    given, primitives = defaultdict(set), set()

    def note(value):
        if "class" in value:
            given[value["class"]].update(value["settings"])
        primitives.update(row[0] for row in value.get("formula", ()))
        return value

    for path in FILES:
        for node in onnx.load(path).graph.node:
            if node.domain == "serrano_py":
                json.loads(node.attribute[0].s, object_hook=note)
    return given, primitives


def leaves(kind):
    children = [child for child in kind.__subclasses__() if settings.is_ours(child)]
    return {leaf for child in children for leaf in leaves(child)} if children else {kind}


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_file_computes_what_it_did_when_it_was_saved(path):
    outputs = sr.load(path).run({})
    with np.load(path.with_suffix(".npz")) as expected:
        assert list(outputs) == list(expected)
        for name, array in expected.items():
            np.testing.assert_allclose(outputs[name], array, 1e-4, 1e-5, err_msg=name, strict=True)


def test_every_operator_that_a_graph_can_hold_has_a_name():
    packages = ("serrano_py.operators.", "serrano_py.graph.")
    kinds = {kind for kind in leaves(sr.Operator) if kind.__module__.startswith(packages)}
    kinds |= {getattr(operators, name) for name in operators.__all__}
    unnamed = {kind.__name__.removesuffix("Operator") for kind in kinds - set(NAMES)}
    assert unnamed <= NEVER_DESCRIBED
    assert len(NAMES) == len(OPERATORS)


def test_the_files_use_every_name_and_setting(used):
    options = {"operator_label", "input_type", "output_type"}
    assert {name: given - options for name, given in used[0].items()} == {
        name: set(settings.setting_names(kind)) for name, kind in OPERATORS.items()
    }


def test_the_files_use_every_primitive(used):
    others = {"argument", "constant", "cast", "where", "checked_index", "guided"}
    assert used[1] == descriptions._UNARY | descriptions._BINARY | others


def test_renaming_the_classes_does_not_change_a_file(tmp_path):
    model = sr.load(SAVED / "v1" / "operators.onnx")
    model.save(tmp_path / "before.onnx")
    names = {kind: kind.__name__ for kind in NAMES}
    try:
        for kind in names:
            kind.__name__ = "Renamed"
        model.save(tmp_path / "after.onnx")
    finally:
        for kind, name in names.items():
            kind.__name__ = name
    assert (tmp_path / "after.onnx").read_bytes() == (tmp_path / "before.onnx").read_bytes()
