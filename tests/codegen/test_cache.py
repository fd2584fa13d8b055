"""Whatever is wrong with the kernel cache costs a compilation, and nothing else."""

import ctypes
import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest

from serrano_py.cli import main
from serrano_py.codegen import cache, linker
from serrano_py.codegen.target import host
from tests.scenes import IS_ROOT, die, killed_in, posix, root, without_privileges


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SERRANO_CACHE_DIR", str(tmp_path / "new" / "kernels"))
    return tmp_path / "new" / "kernels"


@pytest.fixture
def compiles(monkeypatch):
    """Loads code that returns a number, and says whether that had to be compiled."""
    calls, real = [], linker.machine_code
    monkeypatch.setattr(linker, "machine_code", lambda *given: calls.append(1) or real(*given))

    def load(number=7, target=None):
        calls.clear()
        source = f"define i64 @f() nounwind {{ ret i64 {number} }}"
        library = linker.Library(source, ["f"], target or host())
        assert ctypes.CFUNCTYPE(ctypes.c_int64)(library.address)() == number
        return bool(calls)

    return load


def test_code_is_compiled_once(folder, compiles):
    assert [compiles(), compiles(), compiles(8), compiles(8)] == [True, False, True, False]


def test_an_empty_setting_turns_it_off(monkeypatch, compiles, capsys):
    monkeypatch.setenv("SERRANO_CACHE_DIR", "")
    assert compiles()
    assert compiles()
    assert main(["cache", "--clear"]) == 0
    assert "is off" in capsys.readouterr().out


@posix
def test_a_user_without_a_home_has_none(monkeypatch, compiles, tmp_path):
    for name in ("SERRANO_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert [compiles(), compiles()] == [True, True]
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("damage", ["empty", "cut short", "a flipped bit", "another entry"])
def test_a_damaged_entry_is_replaced(folder, compiles, damage):
    compiles()
    (path,) = folder.iterdir()
    compiles(8)
    (other,), good = set(folder.iterdir()) - {path}, path.read_bytes()
    damaged = {
        "empty": b"",
        "cut short": good[:-1],
        "a flipped bit": good[:99] + bytes([good[99] ^ 1]) + good[100:],
        "another entry": other.read_bytes(),
    }
    path.write_bytes(damaged[damage])
    assert [compiles(), compiles()] == [True, False]


def test_another_processor_or_release_has_its_own_entries(folder, compiles, monkeypatch):
    compiles()
    assert compiles(target=dataclasses.replace(host(), features=""))
    plainest = "x86-64" if host().triple.startswith("x86") else "cortex-a53"
    assert compiles(target=dataclasses.replace(host(), cpu=plainest))
    for owner, name in [(linker, "__version__"), (linker.llvm, "llvm_version_info")]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, "the next")
            assert compiles()
    assert not compiles()


@posix
def test_what_others_can_write_to_is_neither_read_nor_written(folder, compiles, capsys):
    compiles()
    (path,) = folder.iterdir()
    modes = folder.stat().st_mode & 0o777, path.stat().st_mode & 0o777
    assert modes == ((0o755, 0o644) if IS_ROOT else (0o700, 0o600))
    path.chmod(0o620)
    main(["cache"])
    assert "1 file in it cannot be used" in capsys.readouterr().out
    assert [compiles(), compiles()] == [True, False]
    folder.chmod(0o777)
    assert [compiles(), compiles(8)] == [True, True]
    assert list(folder.iterdir()) == [path]
    main(["cache"])
    assert "not used, since others can write" in capsys.readouterr().out


@root
def test_what_belongs_to_another_user_is_not_read(folder, compiles, capsys):
    compiles()
    os.chown(*folder.iterdir(), 4242, 4242)
    assert [compiles(), compiles()] == [True, False]
    os.chown(folder, 4242, 4242)
    assert compiles()
    main(["cache"])
    assert capsys.readouterr().out.endswith("not used, since it belongs to another user.\n")


@root
def test_a_cache_that_root_built_serves_other_users(open_folder, compiles, monkeypatch, capsys):
    def as_another_user():
        with without_privileges():
            main(["cache"])
            return compiles(), capsys.readouterr().out.splitlines()[-1]

    main(["cache"])
    monkeypatch.setenv("SERRANO_CACHE_DIR", str(folder := open_folder / "opt" / "kernels"))
    compiles()
    assert as_another_user() == (False, "Nothing is added to it, since it cannot be written.")
    folder.chmod(0o775)
    assert as_another_user() == (True, "It is not used, since others can write to it.")
    folder.chmod(0o700)
    assert as_another_user() == (True, "It is not used, since this user may not enter it.")
    monkeypatch.setenv("SERRANO_CACHE_DIR", str(folder.with_name("other")))
    assert as_another_user()[1].endswith(f"does not exist, and {folder.parent} cannot be written.")


@pytest.mark.skipif(sys.platform != "linux", reason="only there is the folder XDG's")
def test_the_default_folder_is_private(tmp_path, compiles, monkeypatch):
    monkeypatch.delenv("SERRANO_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compiles()
    assert (tmp_path / "serrano_py" / "kernels").stat().st_mode & 0o777 == 0o700


def test_a_read_only_folder_is_still_read(folder, compiles, monkeypatch):
    def refuse(*_):
        raise PermissionError  # as permissions would not, for the superuser

    compiles()
    monkeypatch.setattr(cache, "new_draft", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert [compiles(), compiles(8), compiles(8)] == [False, True, True]


def test_a_folder_that_cannot_be_made(folder, compiles, capsys):
    folder.parent.write_text("a file is in the way")
    assert [compiles(), compiles()] == [True, True]
    main(["cache"])
    assert f"since {folder.parent} is not a folder" in capsys.readouterr().out


def test_two_processes_at_once(folder):
    code = "from serrano_py import functions as F; print(F.relu(F.range(-1e5, 3.0)).sum())"
    pair = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in "ab"]
    assert [float(process.communicate()[0]) for process in pair] == [3, 3]
    names = [path.name for path in folder.iterdir()]
    assert names
    assert not any("partial" in name for name in names)


def test_the_entries_that_were_used_last_are_kept(folder, compiles, monkeypatch):
    for number in (1, 2, 3):
        compiles(number)
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    compiles(1)
    monkeypatch.setattr(cache, "MOST_BYTES", 2 * path.stat().st_size + 99)
    monkeypatch.setattr(cache, "_WRITES_BETWEEN_TRIMS", 1)
    compiles(4)
    assert [compiles(1), compiles(4), compiles(2)] == [False, False, True]


@pytest.fixture
def others(folder, compiles):
    """Files of the user's in the cache's folder, beside one entry."""
    compiles()
    (entry,) = folder.iterdir()
    names = ["notes.txt", "notes.kernel", "partial-1.kernel", "ab" * 32 + ".kernel"]
    for name in names:
        (folder / name).write_bytes(entry.read_bytes())
    (folder / (inner := "cd" * 32 + ".kernel")).mkdir()
    return {*names, inner}


def test_the_command_shows_and_clears_only_kernels(folder, others, capsys):
    assert main(["cache"]) == main(["cache", "--clear"]) == 0
    before, after = capsys.readouterr().out.splitlines()
    assert before.startswith(f"{folder}: 1 kernels")
    assert after.startswith(f"{folder}: 0 kernels")
    assert set(os.listdir(folder)) == others


def test_a_trim_removes_only_kernels(folder, others, compiles, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 0)
    monkeypatch.setattr(cache, "_WRITES_BETWEEN_TRIMS", 1)
    compiles(8)
    assert set(os.listdir(folder)) == others


@posix
@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_draft_of_a_killed_process_is_cleared(folder, monkeypatch):
    monkeypatch.setattr(Path, "replace", die)
    killed_in(lambda: cache.write("key", b"code"))
    assert len(os.listdir(folder)) == 1
    main(["cache", "--clear"])
    assert not os.listdir(folder)
