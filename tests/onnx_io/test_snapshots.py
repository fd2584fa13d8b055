"""A load during which another version is deployed gives one version, or a `ModelError`."""

import itertools
import os
import shutil

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx.helper import make_node

import serrano_py as sr
from serrano_py.onnx_io import files
from tests.onnx_io.small_models import onnx_model
from tests.scenes import posix

pytestmark = posix

X, LAYERS = np.ones((1, 16), np.float32), 3
LAYOUTS = {
    "one file": {},
    "a data file": {"save_as_external_data": True, "location": "weights"},
    "a file each": {"save_as_external_data": True, "all_tensors_to_one_file": False},
}


def write_version(folder, factor, layout):
    """It multiplies by `factor` in each layer, and once more by a number in the model file."""
    names = ["x", *(f"h{layer}" for layer in range(LAYERS))]
    nodes = [make_node("MatMul", [x, f"w_{y}"], [y]) for x, y in itertools.pairwise(names)]
    weights = {f"w_{y}": factor * np.eye(16, dtype=np.float32) for y in names[1:]}
    nodes.append(make_node("Mul", [names[-1], "last"], ["y"]))
    model = onnx_model(nodes, {"x": X}, weights | {"last": np.float32(factor)})
    folder.mkdir(parents=True)
    onnx.save(model, folder / "model.onnx", **LAYOUTS[layout])
    for path in folder.iterdir():
        os.utime(path, (0, 0))  # as reproducible builds do


def switch_link(root):
    (root / "next").symlink_to("v2")
    (root / "next").replace(root / "current")


def swap_folders(root):
    (root / "v1").rename(root / "old")
    (root / "v2").rename(root / "v1")


def each_file(put):
    def deploy(root):
        for path in list((root / "v2").iterdir()):
            put(path, root / "v1" / path.name)

    return deploy


def move_aside(new, old):
    old.rename(old.with_suffix(".old"))
    new.rename(old)


def copy_in_place(new, old):
    """With the same size and modification time, in a later tick of the file system's clock."""
    before = old.stat().st_ctime_ns
    while old.stat().st_ctime_ns == before:
        shutil.copy2(new, old)


DEPLOYS = {
    "link": switch_link,
    "folder": swap_folders,
    "rename": each_file(os.replace),
    "move aside": each_file(move_aside),
    "copy": each_file(copy_in_place),
}


def outcomes(tmp_path, monkeypatch, layout, deploy, path="current/model.onnx"):
    """The versions that loads give, with `deploy` called before each of their reads in turn."""
    found = set()
    for moment in itertools.count():
        root, reads = tmp_path / str(moment), itertools.count()
        for version in (1, 2):
            write_version(root / f"v{version}", version, layout)
        (root / "current").symlink_to("v1")
        for each in (root / "v1").iterdir():  # as Kubernetes lays out a volume
            (root / each.name).symlink_to(f"current/{each.name}")

        def hooked(function, root=root, reads=reads, moment=moment):
            def call(*arguments):
                if next(reads) == moment:
                    deploy(root)
                return function(*arguments)

            return call

        with monkeypatch.context() as patch:
            for name in ("without_weights", "_read_array"):
                patch.setattr(files, name, hooked(getattr(files, name)))
            try:
                y = sr.load(root / path).run({"x": X})["y"][0, 0]
                outcome = {1: "old", 2 ** (LAYERS + 1): "new"}.get(y, "a mixture")
            except sr.ModelError as error:
                outcome = "refused" if "changed while" in str(error) else str(error)
        if next(reads) <= moment:
            assert moment > LAYERS and outcome == "old"
            break
        found.add(outcome)
    return found


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("deploy", DEPLOYS)
def test_a_deployment_at_any_moment(deploy, layout, tmp_path, monkeypatch):
    is_harmless = deploy == "link" or (layout == "one file" and deploy != "copy")
    found = outcomes(tmp_path, monkeypatch, layout, DEPLOYS[deploy])
    assert found == {"old" if is_harmless else "refused"}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_file_is_a_link_through_the_one_that_is_switched(layout, tmp_path, monkeypatch):
    found = outcomes(tmp_path, monkeypatch, layout, switch_link, "model.onnx")
    assert found == {"old" if layout == "one file" else "refused"}


@pytest.mark.parametrize("put", [os.replace, copy_in_place])
def test_data_files_that_change_while_the_model_file_does_not(put, tmp_path):
    def multiply():
        for path in (tmp_path / "v2").glob("w_*"):
            put(path, tmp_path / "v1" / path.name)
        return np.multiply

    for version in (1, 2):
        write_version(tmp_path / f"v{version}", version, "a file each")
    with pytest.raises(sr.ModelError, match=r"data file 'w_h\d' changed"):
        sr.load(tmp_path / "v1" / "model.onnx", operators={"Mul": multiply})


def test_data_files_are_found_in_branches_and_functions(tmp_path):
    model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 17, "own" : 1]>
    g (bool c) => (float[2] y) {
        y = If(c) <
            then_branch = a () => (float[2] t) <float[2] w = {1, 2}> { t = Identity(w) },
            else_branch = b () => (float[2] e) { e = own.F() }
        >
    }
    <domain: "own", opset_import: ["" : 17]>
    F () => (r) { r = Constant<value = float[2] {3, 4}>() }""")
    tensors = (
        model.graph.node[0].attribute[0].g.initializer[0],
        model.functions[0].node[0].attribute[0].t,
    )
    for location, tensor in zip("ab", tensors, strict=True):
        (tmp_path / location).write_bytes(np.float32(tensor.float_data).tobytes())
        tensor.ClearField("float_data")
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=location)
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    loaded = sr.load(path)
    assert [loaded(c=c)["y"].tolist() for c in (True, False)] == [[1, 2], [3, 4]]
