"""Which names an object file needs from the process that loads it.

LLVM adds calls of its own to those of a kernel, such as a stack probe on Windows, so only the
object knows them all. llvmlite makes ELF objects everywhere but on macOS.
"""

import struct
from collections.abc import Iterator

_ELF_SYMBOL_TABLE, _MACH_O_SYMBOL_TABLE = 2, 2


def imports(code: bytes) -> list[str]:
    """The undefined symbols, as C spells them."""
    starts = _in_elf(code) if code.startswith(b"\x7fELF") else _in_mach_o(code)
    return [code[start : code.index(0, start)].decode() for start in starts]


def _in_elf(code: bytes) -> Iterator[int]:
    first, step, count = struct.unpack_from("<40xQ10xHH", code)
    sections = [struct.unpack_from("<4xI16xQQI", code, first + step * i) for i in range(count)]
    for kind, start, size, link in sections:
        if kind == _ELF_SYMBOL_TABLE:
            for name, section in struct.iter_unpack("<I2xH16x", code[start : start + size]):
                if name and not section:
                    yield sections[link][1] + name


def _in_mach_o(code: bytes) -> Iterator[int]:
    (commands,), offset = struct.unpack_from("<16xI", code), 32
    for _ in range(commands):
        kind, size = struct.unpack_from("<II", code, offset)
        if kind == _MACH_O_SYMBOL_TABLE:
            start, count, names = struct.unpack_from("<8xIII", code, offset)
            for name, section in struct.iter_unpack("<IxB10x", code[start : start + 16 * count]):
                if not section:
                    yield names + name + 1  # after the underscore that begins every C name there
        offset += size
