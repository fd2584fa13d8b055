import re
import shutil
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py import operators as O

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz's dot program")
NAMES = [
    'a" ]; b -> c <script>',
    "ends with \\",
    r"\N \G \l",
    "&lt;b&gt; &#65;",
    "<b>x</b>",
    "é|{}",
]


def parsed(dot):
    """The lines of each box, and the arrows between the boxes' names."""
    labels = re.findall(r'^  (\d+) \[label="((?:[^"\\]|\\.)*)"', dot, re.MULTILINE)
    boxes = {number: label.split(r"\n") for number, label in labels}
    arrows = re.findall(r"^  (\d+) -> (\d+);$", dot, re.MULTILINE)
    return list(boxes.values()), {(boxes[a][0], boxes[b][0]) for a, b in arrows}


def chain(names):
    graph = sr.Graph()
    x = graph.input("x", (2,))
    for name in names:
        x = O.ReLUOperator(operator_label=name)(x)
    graph.output("y", x)
    return graph


def with_names():
    graph = sr.Graph()
    graph.output("y", F.concat([graph.input(name, (name,)) for name in NAMES]))
    return graph


def test_boxes_and_arrows():
    graph = sr.Graph()
    w = graph.parameter("w", np.ones((3, 2), np.float32))
    graph.output("y", O.MatMulOperator(operator_label="scores")(graph.input("x", ("n", 3)), w))
    graph.assign(w, w * 2)
    boxes, arrows = parsed(graph.to_dot())
    assert ["scores", "MatMul", "float32 (n, 2)"] in boxes
    assert arrows == {
        ("x", "scores"),
        ("w", "scores"),
        ("scores", "y"),
        ("w", "Multiply"),
        ("Multiply", "w"),
    }


def test_a_large_graph_is_summarised():
    graph = chain(f"step{n}" for n in range(5000))
    boxes, arrows = parsed(graph.to_dot())
    assert (len(boxes), len(arrows)) == (102, 101)
    assert boxes[1] == ["step0", "to step49", "50 nodes", "50 ReLU"]
    assert len(parsed(graph.to_dot(max_nodes=None))[0]) == 5002
    with pytest.raises(sr.InputError, match="max_nodes"):
        graph.to_dot(0)


def test_a_summary_follows_the_modules_in_the_names():
    graph = chain(f"/layer.{i}/part.{j}/Relu" for i in range(4) for j in range(30 + i))
    assert [box[2] for box in parsed(graph.to_dot())[0][1:-1]] == [
        f"{count} nodes" for count in (30, 31, 32, 33)
    ]


def test_a_name_cannot_add_to_the_picture():
    boxes, arrows = parsed(with_names().to_dot())
    assert (len(boxes), len(arrows)) == (len(NAMES) + 2, len(NAMES) + 1)


@needs_dot
def test_a_picture_shows_names_as_they_are():
    graph = with_names()
    for shown in (graph, sr.Model(graph)):
        picture = ElementTree.fromstring(shown._repr_svg_())
        assert set(NAMES) <= {text.text for text in picture.findall(".//{*}text")}
        assert not picture.findall(".//{*}script")


def test_without_the_program_or_the_package_there_is_no_picture(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert chain("a")._repr_svg_() is None
    monkeypatch.setitem(sys.modules, "graphviz", None)
    assert chain("a")._repr_svg_() is None
