import contextlib
import errno
import functools
import io
import itertools
import os
import stat
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest

from serrano_py.core import files, overwriting
from serrano_py.core.drafts import sweep
from serrano_py.core.files import replacing
from tests.scenes import die, files_of_at_most, killed_in, link, posix, root, without_privileges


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


@root
@pytest.mark.parametrize("writer", [contextlib.nullcontext, without_privileges])
def test_the_owner_is_kept(writer, open_folder):
    (path := open_folder / "file").write_bytes(b"the old content")
    path.chmod(0o666)
    os.chown(path, 1234, 5678)
    with writer():
        write(path)
    assert (path.stat().st_uid, path.stat().st_gid, path.read_bytes()) == (1234, 5678, b"new")
    assert list(open_folder.iterdir()) == [path]


def test_a_read_only_file_is_refused(open_folder):
    with without_privileges():
        write(path := open_folder / "file", b"old")
        path.chmod(0o444)
        with pytest.raises(PermissionError, match="file"):
            write(path)
    assert path.read_bytes() == b"old"


@posix
def test_a_file_in_a_read_only_folder_is_written_once_its_content_is_whole(open_folder):
    write(path := open_folder / "file", b"old")
    path.chmod(0o666)
    open_folder.chmod(0o555)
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


@pytest.mark.parametrize("exists", [False, True])
def test_a_full_disk_is_reported_with_the_path(tmp_path, exists):
    path = tmp_path / "file"
    if exists:
        write(path, b"old")
    with pytest.raises(OSError) as raised, files_of_at_most(100):
        write(path, bytes(200))
    assert str(raised.value) == f"[Errno {errno.EFBIG}] File too large: {str(path)!r}"
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"] * exists


@pytest.mark.skipif(sys.platform != "linux", reason="only there is a device that is always full")
def test_a_full_device_is_reported_with_the_path():
    with pytest.raises(OSError, match=r"No space left on device: '/dev/full'$"):
        write("/dev/full")


def test_a_file_on_a_read_only_file_system_may_itself_be_mounted_for_writing(tmp_path, monkeypatch):
    def new_draft(folder, mode, real=files.new_draft):
        if folder == tmp_path:
            raise OSError(errno.EROFS, "Read-only file system")
        return real(folder, mode)

    write(path := tmp_path / "file", b"old")
    monkeypatch.setattr(files, "new_draft", new_draft)
    write(path)
    assert path.read_bytes() == b"new"


OLD = b"the old content"


@pytest.fixture
def mounted(tmp_path, monkeypatch):
    """A file that no rename can replace."""
    write(path := tmp_path / "file", OLD)
    monkeypatch.setattr(Path, "replace", Mock(side_effect=OSError(errno.EBUSY, "busy")))
    return path


def before_each_write(monkeypatch, action):
    """Have a file that is overwritten take four bytes at a time, each after `action()`."""

    class Slow(io.FileIO):
        def write(self, data):
            action()
            return super().write(data[:4])

    def open_slowly(path, mode, **options):
        return Slow(path, mode) if mode == "r+b" else open(path, mode, **options)

    monkeypatch.setattr(overwriting, "open", open_slowly, raising=False)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("new", [b"SHORTER", OLD.upper(), OLD.upper() * 2])
def test_a_failure_at_any_point_of_overwriting_leaves_the_old_file(
    mounted, new, error, monkeypatch
):
    for failures in itertools.count():
        before_each_write(monkeypatch, Mock(side_effect=[*[None] * failures, error, *[None] * 99]))
        with contextlib.suppress(type(error)):
            write(mounted, new)
            break
        assert [each.read_bytes() for each in mounted.parent.iterdir()] == [OLD]
    assert failures > len(new) // 4
    assert [each.read_bytes() for each in mounted.parent.iterdir()] == [new]


def test_a_disk_that_stays_full_leaves_the_old_file(mounted):
    disk = contextlib.ExitStack()
    with pytest.raises(OSError, match="too large"), disk, replacing(mounted) as file:
        file.write(bytes(100))
        file.flush()
        disk.enter_context(files_of_at_most(50))
    assert [each.read_bytes() for each in mounted.parent.iterdir()] == [OLD]


def test_old_content_that_cannot_be_put_back_is_kept_beside_the_file(mounted, monkeypatch):
    full = itertools.repeat(OSError(errno.ENOSPC, "full"))
    before_each_write(monkeypatch, Mock(side_effect=itertools.chain([None, None], full)))
    with pytest.raises(OSError, match=r"is kept in .*\.old"):
        write(mounted, OLD.upper())
    assert [each.read_bytes() for each in mounted.parent.glob("*.old")] == [OLD]


@pytest.mark.parametrize("new", [b"SHORTER", OLD.upper(), OLD.upper() * 2])
def test_a_half_overwritten_file_begins_with_a_zero(mounted, new, monkeypatch):
    seen = set()
    before_each_write(monkeypatch, lambda: seen.add(mounted.read_bytes()))
    write(mounted, new)
    assert {each[0] for each in seen - {OLD}} == {0}


@posix
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("writes", range(1, 10))
def test_the_old_content_outlives_killed_overwrites_until_one_ends(mounted, writes, monkeypatch):
    def write_until_killed(last):
        count = itertools.count()
        before_each_write(monkeypatch, lambda: next(count) == last and die())
        write(mounted, OLD.upper() * 2)

    for last in (writes, 2):
        killed_in(functools.partial(write_until_killed, last))
        sweep(mounted.parent)
        assert overwriting.backup_of(mounted).read_bytes() == OLD
    write(mounted)
    assert [each.read_bytes() for each in mounted.parent.iterdir()] == [b"new"]


@posix
@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_drafts_of_killed_writers_go_and_nothing_else_does(tmp_path):
    def write_until_killed():
        with replacing(tmp_path / "first"):
            die()

    (mine := tmp_path / ".serrano-mine.partial").touch()
    with replacing(tmp_path / "slow") as file:
        for _ in range(3):
            killed_in(write_until_killed)
            assert len(os.listdir(tmp_path)) == 3
        write(tmp_path / "second")
        file.write(b"whole")
    assert sorted(os.listdir(tmp_path)) == [mine.name, "second", "slow"]
    assert (tmp_path / "slow").read_bytes() == b"whole"


def test_writers_in_one_folder_leave_each_others_drafts_alone(tmp_path):
    def write_often(name):
        for count in range(50):
            write(tmp_path / name, b"%d" % count)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_often, "abcd"))
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"49"] * 4
