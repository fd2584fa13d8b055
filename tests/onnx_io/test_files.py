"""Model files as users bring them."""

import gzip

import onnx
import pytest

import serrano_py as sr
from tests.compiler.checking import assert_close
from tests.onnx_io.small_models import B, W, X, dense_layer
from tests.scenes import link


def assert_works(source):
    assert_close(sr.load(source).run({"x": X})["y"], X @ W + B)


def with_external_data(folder, **entries):
    """The path of a model whose weights are in `folder`/weights, but which says `entries`."""
    folder.mkdir(parents=True)
    model, path = dense_layer(), folder / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())
    return path


def test_every_kind_of_source(tmp_path):
    data, path = dense_layer().SerializeToString(), tmp_path / "modèle 1.onnx"
    path.write_bytes(data)
    for source in (path, str(path), data, bytearray(data), memoryview(data), dense_layer()):
        assert_works(source)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
        (b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>", "HTML"),
        (b'{"error": "not found"}', "JSON"),
        (b"Entry not found", "not an ONNX model"),
        (bytes(1000), "not an ONNX model"),
        (gzip.compress(b"model", mtime=0), "gzip"),
        (dense_layer().SerializeToString()[:150], "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_model_is_named(tmp_path, content, cause):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(sr.ModelError, match=rf"model\.onnx: .*{cause}"):
        sr.load(path)


def test_what_is_not_a_file(tmp_path):
    for source in (tmp_path, tmp_path / "missing", "x" * 5000, "a\0b", "", None, 3):
        with pytest.raises(sr.ModelError):
            sr.load(source)


def test_a_model_needs_its_files_only_while_it_loads(tmp_path):
    path = with_external_data(tmp_path / "model")
    model = sr.load(path)
    for file in path.parent.iterdir():
        file.write_bytes(b"")
    assert_close(model.run({"x": X})["y"], X @ W + B)


def test_links_into_a_folder_of_blobs(tmp_path):
    blobs, snapshot = with_external_data(tmp_path / "blobs").parent, tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for name, blob in [("model.onnx", "1a2b"), ("weights", "3c4d")]:
        (blobs / name).rename(blobs / blob)
        link(snapshot / name, f"../../blobs/{blob}")
    assert_works(snapshot / "model.onnx")


@pytest.mark.parametrize("location", ["../other/weights", "a/../../other/weights", "{}", "link"])
def test_data_outside_the_folder_is_refused(tmp_path, location):
    outside = with_external_data(tmp_path / "other").with_name("weights")
    path = with_external_data(tmp_path / "model", location=location.format(outside))
    if location == "link":
        link(path.with_name("link"), outside)
    with pytest.raises(sr.ModelError, match="outside the model's folder"):
        sr.load(path)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "gone"}, "'gone' is missing"),
        ({"location": ""}, "missing"),
        ({"location": "a\0b"}, "'w'|data file"),
        ({"offset": "100"}, "truncated"),
        ({"offset": "-4"}, "'[wb]'"),
        ({"offset": "start"}, "'[wb]'"),
        ({"length": "8"}, "96 bytes"),
    ],
)
def test_data_that_is_not_where_the_model_says(tmp_path, entries, cause):
    with pytest.raises(sr.ModelError, match=cause):
        sr.load(with_external_data(tmp_path / "model", **entries))


def test_bytes_have_no_folder_to_read_data_from(tmp_path, monkeypatch):
    path = with_external_data(tmp_path / "model")
    monkeypatch.chdir(path.parent)
    with pytest.raises(sr.ModelError, match="by its path"):
        sr.load(path.read_bytes())


@pytest.mark.parametrize("dims", [[2**40, 2**20], [-4, -6], [5, 6], [1] * 100])
@pytest.mark.parametrize("as_bytes", [True, False])
def test_a_tensor_whose_shape_belies_its_data(dims, as_bytes):
    model = dense_layer()
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(sr.ModelError, match="'w'"):
        sr.load(model.SerializeToString() if as_bytes else model)
