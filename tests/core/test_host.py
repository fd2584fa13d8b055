import ctypes
import math
import os
import platform
import sys
import sysconfig
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
from numpy._core._multiarray_umath import __cpu_features__

import serrano_py as sr
from serrano_py.backends.cpu.gemm import dots
from serrano_py.codegen.linker import machine_code
from serrano_py.codegen.target import describe
from serrano_py.core import host
from serrano_py.delegates import Profiler
from tests.scenes import FEEDS, branching_model

ASIMD, ASIMDDP, SVE = 1 << 1, 1 << 20, 1 << 22  # from Linux's asm/hwcap.h


def arm_target(monkeypatch, system, listed, capabilities=0):
    """The target on an Arm machine for which LLVM gives the `listed` features."""
    triple = "arm64-apple-darwin24" if system == "darwin" else "aarch64-unknown-linux-gnu"
    llvm = SimpleNamespace(
        get_process_triple=lambda: triple,
        get_host_cpu_name=lambda: "generic",
        get_host_cpu_features=lambda: SimpleNamespace(flatten=lambda: listed),
    )
    libc = SimpleNamespace(getauxval=lambda key: {16: capabilities}[key.value])
    with monkeypatch.context() as patch:
        patch.setattr(host, "llvm", llvm)
        patch.setattr(sys, "platform", system)
        patch.setattr(ctypes, "CDLL", lambda _: libc)
        return describe(*host.processor())


@pytest.mark.parametrize(
    ("system", "listed", "capabilities", "has_sdot"),
    [
        ("linux", "+crc,+neon", ASIMD | ASIMDDP, True),
        ("linux", "+crc,+neon", ASIMD, False),
        ("darwin", "", 0, True),
    ],
)
def test_sdot_is_chosen_where_arm_has_it(system, listed, capabilities, has_sdot, monkeypatch):
    dot = dots.best_for(arm_target(monkeypatch, system, listed, capabilities), is_small=False)
    assert ("sdot" in (dot.whole or "")) == has_sdot


@pytest.mark.parametrize("capabilities", [ASIMD, ASIMD | SVE])
def test_sve2_counts_only_with_sve(capabilities, monkeypatch):
    target = arm_target(monkeypatch, "linux", "+neon,+sve2", capabilities)
    source = "define <2 x i64> @f(<2 x i64> %x) { %y = mul <2 x i64> %x, %x  ret <2 x i64> %y }"
    assert ("z0.d" in machine_code(source, target, assembly=True)) == bool(capabilities & SVE)


def test_numpy_sees_the_same_features():
    is_arm = platform.machine().lower() in ("aarch64", "arm64")
    ours, theirs = ("dotprod", "ASIMDDP") if is_arm else ("avx2", "AVX2")
    assert describe(*host.processor()).has(ours) == __cpu_features__[theirs]


def test_cache_sizes_are_read_from_the_system(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_CACHES", tmp_path)
    assert host.data_caches() == (32768, 524288)
    listed = [("1", "Data", "48K"), ("1", "Instruction", "32K"), ("2", "Unified", "2048K")]
    for index, fields in enumerate([*listed, ("3", "Unified", "107520K")]):
        (folder := tmp_path / f"index{index}").mkdir()
        for name, text in zip(("level", "type", "size"), fields, strict=True):
            (folder / name).write_text(f"{text}\n")
    assert host.data_caches() == (49152, 2097152)
    (tmp_path / "index2" / "size").write_text("0K\n")
    (tmp_path / "index0" / "size").unlink()
    assert host.data_caches() == (32768, 524288)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs an affinity mask")
def test_the_pools_size_follows_the_affinity_mask():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert sr.Scheduler().workers == 1
    finally:
        os.sched_setaffinity(0, allowed)


NO_LIMIT = str(2**63 - 4096)  # as version 1 writes it


@pytest.fixture
def join(tmp_path, monkeypatch):
    """Puts the process in a `group` of a mock hierarchy, whose `files` are under its `root`."""
    monkeypatch.setattr(host, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    groups, mounts = [], ["22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw"]

    def join(controllers, group, files, root="/"):
        point = tmp_path / f"control groups {controllers}".strip()
        for name, text in files.items():
            (point / name).parent.mkdir(parents=True, exist_ok=True)
            (point / name).write_text(f"{text}\n")
        escaped = (x.replace("\\", r"\134").replace(" ", r"\040") for x in (root, str(point)))
        kind = f"cgroup cgroup rw,{controllers}" if controllers else "cgroup2 none rw,nsdelegate"
        groups.append(f"{len(mounts) if controllers else 0}:{controllers}:{group}")
        mounts.append(f"30 22 0:26 {' '.join(escaped)} rw,nosuid shared:9 master:2 - {kind}")
        for name, lines in [("cgroup", groups), ("mountinfo", mounts)]:
            (tmp_path / name).write_text("\n".join([*lines, ""]))

    return join


def quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("controllers", "group", "files", "expected"),
    [
        ("", "/", {"cpu.max": "250000 100000"}, 3),
        ("", "/", {"cpu.max": "max 100000"}, 64),
        ("", "/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "max 100000"}, 4),
        ("cpu", "/", quota(".", 50000), 1),
        ("cpu", "/", quota(".", -1), 64),
        ("cpu,cpuacct", "/a/b", quota(".", -1) | quota("a", -1) | quota("a/b", 200000), 2),
        ("cpu,cpuacct", "/a/b", quota("a", 500000) | quota("a/b", -1) | quota("c", 100000), 5),
        ("cpuset", "/", quota(".", 50000), 64),
    ],
)
def test_the_pools_size_follows_a_containers_quota(controllers, group, files, expected, join):
    join(controllers, group, files)
    assert sr.Scheduler().workers == expected


@pytest.mark.parametrize(
    ("controllers", "file", "unlimited"),
    [("", "memory.max", "max"), ("memory", "memory.limit_in_bytes", NO_LIMIT)],
)
@pytest.mark.parametrize(
    ("root", "group", "limits"),
    [
        ("/", "/", {".": 1000}),
        ("/", "/job 1/step", {".": None, "job 1": 2000, "job 1/step": 1000}),
        ("/", "/job/step", {".": None, "job": 1000, "job/step": None, "other": 1, "job/step/x": 1}),
        ("/docker/a b", "/docker/a b", {".": 1000, "docker/a b": 1}),
        ("/docker/a", "/docker/a/service", {".": 2000, "service": 1000}),
        ("/..", "/", {".": 1000}),
        ("/", "/../beside", {".": 1000, "../beside": 1}),
    ],
)
def test_usable_memory_is_the_least_that_a_group_or_one_above_allows(
    controllers, file, unlimited, root, group, limits, join
):
    join("cpu", "/other", {})
    join(controllers, group, {f"{x}/{file}": n or unlimited for x, n in limits.items()}, root)
    assert host.usable_memory.__wrapped__() == 1000


def test_a_limit_above_what_a_container_sees(join):
    stat = "rss 10\nhierarchical_memory_limit 1000\nhierarchical_memsw_limit 5"
    join("memory", "/pod/a", {"memory.limit_in_bytes": NO_LIMIT, "memory.stat": stat}, "/pod/a")
    join("", "/", {})
    assert host.usable_memory.__wrapped__() == 1000


def test_without_a_limit_usable_memory_is_the_machines(join):
    installed = pytest.approx(psutil.virtual_memory().total, 0.01)
    assert host.usable_memory.__wrapped__() == installed
    join("memory", "/", {"memory.limit_in_bytes": NO_LIMIT})
    assert host.usable_memory.__wrapped__() == installed


def test_objects_are_laid_out_as_kernels_expect():
    items = ("first", np.arange(9)[2:])
    array = ctypes.c_size_t.from_address(id(items) + host.TUPLE_ITEMS_OFFSET + 8).value
    assert array == id(items[1])
    data = ctypes.c_size_t.from_address(array + host.ARRAY_DATA_OFFSET).value
    assert data == items[1].ctypes.data


def test_the_build_of_python_is_recognised():
    assert bool(sysconfig.get_config_var("Py_GIL_DISABLED")) == host.IS_FREE_THREADED


def test_native_code_reads_pythons_clock():
    model, profiler, before = branching_model(), Profiler(), time.perf_counter()
    model.run(FEEDS, delegate=profiler)
    assert before <= profiler.records[0].start <= profiler.records[0].end <= time.perf_counter()


def test_c_functions_are_found_by_name():
    fmod = ctypes.CFUNCTYPE(*[ctypes.c_double] * 3)(host.c_function("fmod"))
    assert (fmod(7, 4), fmod(7, math.inf)) == (3, 7)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_its_own_pages():
    pages = host.fresh_pages(1 << 16)
    if (child := os.fork()) == 0:
        pages[0] = 1
        os._exit(0)
    assert (os.waitpid(child, 0)[1], pages[0]) == (0, 0)


@pytest.mark.parametrize("refusals", [2, 3])
def test_a_rename_waits_a_while_for_an_open_file(refusals, monkeypatch):
    monkeypatch.setattr(host, "_PAUSES_FOR_OPEN_FILES", (0, 0))
    monkeypatch.setattr(Path, "replace", Mock(side_effect=[*[PermissionError] * refusals, None]))
    if refusals == 2:
        host.rename_over(Path("a"), Path("b"))
    else:
        with pytest.raises(PermissionError):
            host.rename_over(Path("a"), Path("b"))
    assert Path.replace.call_count == 3
