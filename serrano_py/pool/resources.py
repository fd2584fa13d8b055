"""How much of the machine this process may use."""

import functools
import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def usable_cpus() -> int:
    """The CPUs in the process's affinity mask, or fewer if a container's quota says so."""
    count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    quotas = [_numbers(folder / "cpu.max") for folder in _control_groups()]
    quotas.append(
        _numbers(_CGROUP / "cpu/cpu.cfs_quota_us") + _numbers(_CGROUP / "cpu/cpu.cfs_period_us")
    )
    return min([count, *(math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2)])


@functools.cache
def usable_memory() -> int:
    """The machine's memory in bytes, or a container's limit if that is lower."""
    installed = (
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else 1 << 40
    )
    files = [folder / "memory.max" for folder in _control_groups()]
    files.append(_CGROUP / "memory/memory.limit_in_bytes")
    return min([installed, *(limit for file in files for limit in _numbers(file))])


def _control_groups() -> list[Path]:
    """The process's version 2 control group and those above it, any of which may set a limit."""
    own = [
        line[4:]
        for line in _read(Path("/proc/self/cgroup")).splitlines()
        if line.startswith("0::/")
    ]
    return [_CGROUP / part for path in map(Path, own) for part in (path, *path.parents)] or [
        _CGROUP
    ]


def _numbers(file: Path) -> list[int]:
    """The limits in a control file, which writes "max" or -1 for none."""
    return [int(word) for word in _read(file).split() if word.isdigit()]


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
