import contextlib
import errno
import os
import stat
import sys
import tempfile
from pathlib import Path
from unittest.mock import Mock

import pytest

from serrano_py.core.files import replacing
from tests.scenes import link, posix

NOBODY = 65534
IS_ROOT = os.name == "posix" and os.geteuid() == 0


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    path = tmp_path / "file"
    with replacing(path) as file:
        file.write(b"old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_an_error_names_the_file_that_was_asked_for(tmp_path):
    with pytest.raises(FileNotFoundError, match="wanted"), replacing(tmp_path / "no" / "wanted"):
        pytest.fail("the folder does not exist")


def write(path, content=b"new"):
    with replacing(path) as file:
        file.write(content)


@pytest.fixture
def folder():
    """A folder that anyone may enter, which pytest's own are not."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o777)
        yield Path(name)


@contextlib.contextmanager
def without_privileges():
    if not IS_ROOT:
        yield
        return
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


@posix
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755], ids=oct)
def test_permissions_are_kept_even_while_it_is_written(mode, tmp_path):
    (path := tmp_path / "file").touch()
    path.chmod(mode)
    with replacing(path):
        assert {stat.S_IMODE(each.stat().st_mode) for each in tmp_path.iterdir()} == {mode}
    assert stat.S_IMODE(path.stat().st_mode) == mode


def test_a_new_file_has_the_permissions_that_open_gives(tmp_path):
    write(tmp_path / "ours")
    (tmp_path / "theirs").write_bytes(b"")
    assert (tmp_path / "ours").stat().st_mode == (tmp_path / "theirs").stat().st_mode


@pytest.mark.skipif(not IS_ROOT, reason="only root can make another user's file")
@pytest.mark.parametrize("writer", [contextlib.nullcontext, without_privileges])
def test_the_owner_is_kept(writer, folder):
    (path := folder / "file").write_bytes(b"the old content")
    path.chmod(0o666)
    os.chown(path, 1234, 5678)
    with writer():
        write(path)
    assert (path.stat().st_uid, path.stat().st_gid, path.read_bytes()) == (1234, 5678, b"new")
    assert list(folder.iterdir()) == [path]


def test_a_read_only_file_is_refused(folder):
    with without_privileges():
        write(path := folder / "file", b"old")
        path.chmod(0o444)
        with pytest.raises(PermissionError, match="file"):
            write(path)
    assert path.read_bytes() == b"old"


@posix
def test_a_file_in_a_read_only_folder_is_written_once_its_content_is_whole(folder):
    write(path := folder / "file", b"old")
    path.chmod(0o666)
    folder.chmod(0o555)
    with without_privileges():
        with pytest.raises(KeyboardInterrupt), replacing(path) as file:
            file.write(b"half")
            raise KeyboardInterrupt
        assert path.read_bytes() == b"old"
        write(path)
    assert path.read_bytes() == b"new"


def test_a_mounted_file_is_written(monkeypatch, tmp_path):
    write(path := tmp_path / "file", b"old")
    monkeypatch.setattr(Path, "replace", Mock(side_effect=OSError(errno.EBUSY, "busy")))
    write(path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"new"]


def test_a_file_that_is_being_read_never_changes_under_its_reader(tmp_path):
    write(path := tmp_path / "file", b"old")
    on_windows = sys.platform == "win32"
    with path.open("rb") as reader:
        with pytest.raises(PermissionError) if on_windows else contextlib.nullcontext():
            write(path)
        assert reader.read() == b"old"
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old" if on_windows else b"new"]


def test_a_link_is_followed_whether_or_not_its_target_exists(tmp_path):
    path = link(tmp_path / "link", "target")
    for content in (b"first", b"second"):
        write(path, content)
        assert path.is_symlink() and (tmp_path / "target").read_bytes() == content


@posix
def test_a_folder_and_a_cycle_of_links_are_refused(tmp_path):
    with pytest.raises(IsADirectoryError):
        write(tmp_path)
    with pytest.raises(OSError, match="symbolic links"):
        write(link(tmp_path / "link", "link"))


@posix
def test_a_pipe_is_written_into(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write(path)
        assert reader.read() == b"new" and path.is_fifo()


@pytest.mark.skipif(sys.platform != "linux", reason="only there is /dev/fd a folder of links")
def test_an_open_file_without_a_name_is_written(tmp_path):
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        write(f"/dev/fd/{file.fileno()}")
        file.seek(0)
        assert file.read() == b"new" and not list(tmp_path.iterdir())
