"""All that differs between processors, systems and builds of Python.

Each thing has a default that is right anywhere, and a better answer where the system gives one.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import math
import mmap
import os
import re
import stat
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import llvmlite.binding as llvm

if sys.platform != "win32":
    import fcntl

_IS_WINDOWS = sys.platform == "win32"

# The processor.

DEFAULT_CACHES = 32 << 10, 512 << 10  # the small end of what is sold
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_SMALLEST_CACHE = 16  # KiB. Some virtual machines list their caches as empty.
#: Linux's key for the word of an Arm processor's capabilities, and two of its bits.
_AT_HWCAP, _HWCAP_DOTPROD, _HWCAP_SVE = 16, 1 << 20, 1 << 22


def processor() -> tuple[str, str, str]:
    """LLVM's triple, its name for the processor, and the features, as in "+avx2,-avx512f"."""
    triple = llvm.get_process_triple()
    try:
        listed = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the name implies the basics
        listed = ""
    features = [listed, *(_arm_features() if triple.startswith(("aarch64", "arm64")) else ())]
    return triple, llvm.get_host_cpu_name(), ",".join(filter(None, features))


def _arm_features() -> list[str]:
    """What LLVM leaves out or gets wrong. These come last, and so overrule it."""
    if sys.platform == "darwin":
        return ["+dotprod"]  # every Mac has it
    if sys.platform != "linux":
        return []
    capabilities = ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP))
    dot = "+dotprod" if capabilities & _HWCAP_DOTPROD else "-dotprod"
    # A virtual machine on Apple's M4 may list SVE2 without SVE, and then runs neither.
    return [dot] if capabilities & _HWCAP_SVE else [dot, "-sve"]


def data_caches() -> tuple[int, int]:
    """The sizes of a core's L1 and L2 data caches, in bytes."""
    sizes = dict(zip("12", DEFAULT_CACHES, strict=True))
    for folder in _CACHES.glob("index*"):
        level, kind, size = (_read(folder / name).strip() for name in ("level", "type", "size"))
        kibibytes = int(size.removesuffix("K") or 0)
        if kind != "Instruction" and kibibytes >= _SMALLEST_CACHE:
            sizes[level] = kibibytes << 10
    return sizes["1"], sizes["2"]


# How much of the machine this process may use.

_PROCESS = Path("/proc/self")
#: A line of `cgroup`: a hierarchy's controllers, and the process's group in it.
_MEMBERSHIP = re.compile(r"^\d+:([^:]*):(.*)$", re.MULTILINE)
#: A hierarchy of control groups in `mountinfo`: its root, mount point, file system and options.
_MOUNT = re.compile(r"^(?:[^ ]+ ){3}([^ ]+) ([^ ]+) .* - (cgroup2?) [^ ]* (.*)$", re.MULTILINE)
#: Version 1 says what the groups above allow, even those that a container cannot see.
_INHERITED_LIMIT = re.compile(r"^hierarchical_memory_limit (\d+)$", re.MULTILINE)
_UNKNOWN_MEMORY = 1 << 40  # so large that nothing is refused which might have fitted


def usable_cpus() -> int:
    """The CPUs in the process's affinity mask, or fewer if a container's quota says so."""
    count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    quotas = [
        _numbers(group, "cpu.max") or _numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        for group in _control_groups("cpu")
    ]
    return min([count, *(math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2)])


@functools.cache
def usable_memory() -> int:
    """The machine's memory in bytes, or a container's limit if that is lower."""
    limits = [_installed_memory() or _UNKNOWN_MEMORY]
    for group in _control_groups("memory"):
        limits += _numbers(group, "memory.max", "memory.limit_in_bytes")
        limits += map(int, _INHERITED_LIMIT.findall(_read(group / "memory.stat")))
    return min(limits)


def _installed_memory() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX: its own size, then the total
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    with contextlib.suppress(ValueError, OSError):
        return max(os.sysconf("SC_PHYS_PAGES"), 0) * os.sysconf("SC_PAGE_SIZE")
    return 0


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of the process's control groups and those above them, which may all set limits.

    Version 1 has a hierarchy for each set of controllers, and version 2 one that lists none. A
    system can have both. The files are described in cgroups(7) and proc(5).
    """
    own: dict[str, str] = {}
    for controllers, path in _MEMBERSHIP.findall(_read(_PROCESS / "cgroup")):
        own |= dict.fromkeys(controllers.split(","), path)
    for root, point, kind, options in _MOUNT.findall(_read(_PROCESS / "mountinfo")):
        if kind == "cgroup2":
            yield from _folders_up_from(own.get("", "/"), root, point)
        elif controller in options.split(","):
            yield from _folders_up_from(own.get(controller, "/"), root, point)


def _folders_up_from(group: str, root: str, point: str) -> list[Path]:
    """A mount shows only the groups under its `root`, which is often a container's own group."""
    path, top, mounted = Path(group), _unescaped(root), _unescaped(point)
    if not path.is_relative_to(top) or ".." in path.relative_to(top).parts:
        return [mounted]  # a namespace hides the way from there to the group
    inside = path.relative_to(top)
    return [mounted / part for part in (inside, *inside.parents)]


def _unescaped(field: str) -> Path:
    """The table of mounts writes white space and backslashes in octal."""
    return Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field))


def _numbers(group: Path, *files: str) -> list[int]:
    """The limits in a group's control files, which write "max" or -1 for none."""
    return [int(word) for file in files for word in _read(group / file).split() if word.isdigit()]


def _read(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""


# What native code reads and calls.

#: NumPy's C API keeps an array's data pointer straight after the object header, and CPython a
#: tuple's items after its fixed part. Both sizes change with the build and the release.
ARRAY_DATA_OFFSET, TUPLE_ITEMS_OFFSET = object.__basicsize__, tuple.__basicsize__

#: `time.perf_counter_ns` without the GIL; and whether it stores the time rather than returns it.
CLOCK, CLOCK_STORES = (
    ("PyTime_PerfCounterRaw", True)
    if sys.version_info >= (3, 13)
    else ("_PyTime_GetPerfCounter", False)
)

#: Without the GIL, an object that one thread drops is freed by the thread that made it, the next
#: time that this one runs Python code.
IS_FREE_THREADED = "free-threading" in sys.version

CUDA_DRIVER = "nvcuda.dll" if _IS_WINDOWS else "libcuda.so.1"
#: On Windows LLVM would take a name from whichever library was loaded last, which may be an
#: obsolete C runtime. The stack probe is in ntdll.
_C_LIBRARIES = ("ucrtbase", "ntdll") if _IS_WINDOWS else ()


def c_function(name: str) -> int | None:
    """The address of a function of Python's, of C's, or of the compiler's support library."""
    for library in (ctypes.pythonapi, *map(ctypes.CDLL, _C_LIBRARIES)):
        with contextlib.suppress(AttributeError):
            return ctypes.cast(library[name], ctypes.c_void_p).value
    address: int | None = llvm.address_of_symbol(name)
    return address


# Processes and memory.


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where processes can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def fresh_pages(nbytes: int) -> mmap.mmap:
    """Zeros that take memory only once they are written, and that no forked child shares."""
    # Windows has no fork, and would reserve room for a private mapping twice.
    return mmap.mmap(-1, nbytes, access=mmap.ACCESS_WRITE if _IS_WINDOWS else mmap.ACCESS_COPY)


# Files.

#: Seconds between tries. Virus scanners and indexers open each new file for a moment.
_PAUSES_FOR_OPEN_FILES = (0.01, 0.05, 0.2, 0.75) if _IS_WINDOWS else ()


def rename_over(source: Path, target: Path) -> None:
    """All at once. Windows refuses while either file is open, with a `PermissionError`."""
    for pause in _PAUSES_FOR_OPEN_FILES:
        with contextlib.suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    source.replace(target)


@contextlib.contextmanager
def marked_in_use(file: IO[bytes]) -> Iterator[None]:
    """Keeps `is_abandoned` false until the block or the process ends, even if `file` is closed."""
    if sys.platform == "win32":
        yield
        return
    with open(os.dup(file.fileno()), "wb") as holder:
        with contextlib.suppress(OSError):  # without locks, nothing counts as abandoned either
            fcntl.flock(holder, fcntl.LOCK_EX)
        yield


def is_abandoned(file: IO[bytes]) -> bool:
    """Whether no live process has marked a file as in use. None can until `file` is closed.

    The system releases the locks of a process that dies. On Windows a file that is open cannot be
    removed anyway, and its age covers the moment between closing it and renaming it.
    """
    if sys.platform == "win32":
        return time.time() - os.fstat(file.fileno()).st_mtime > 60
    with contextlib.suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return True
    return False


def remove_open_file(path: Path, file: IO[bytes]) -> None:
    if _IS_WINDOWS:
        file.close()
    path.unlink()


def flush_to_disk(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())
    if sys.platform == "darwin":  # whose fsync leaves the data in the drive's own cache
        with contextlib.suppress(OSError):  # not every file system can do better
            fcntl.fcntl(file, fcntl.F_FULLFSYNC)


def is_broken_pipe(error: BaseException) -> bool:
    """Windows reports a write to a pipe that has no reader as an invalid argument."""
    if _IS_WINDOWS and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.filename is None
    return isinstance(error, BrokenPipeError)


def is_superuser() -> bool:
    return sys.platform != "win32" and os.geteuid() == 0


def why_untrusted(status: os.stat_result) -> str | None:
    """None if only this user and root can write to a file, and else who can.

    On Windows access lists decide that, and the user's own folders have private ones.
    """
    if sys.platform == "win32":
        return None
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return "others can write to it"
    return None if status.st_uid in (0, os.geteuid()) else "it belongs to another user"
