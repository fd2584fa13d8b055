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
from serrano_py.backends.cpu import dots
from serrano_py.core import host
from serrano_py.delegates import Profiler
from serrano_py.jit.linker import machine_code
from serrano_py.jit.target import describe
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


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_the_pools_size_follows_a_containers_quota(files, expected, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert sr.Scheduler().workers == expected


def test_usable_memory_is_the_machines_or_a_containers(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    assert host.usable_memory.__wrapped__() == pytest.approx(psutil.virtual_memory().total, 0.01)
    (tmp_path / "memory.max").write_text("1000000\n")
    assert host.usable_memory.__wrapped__() == 1000000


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
