"""Device memory, which is NumPy's. What is new or freed is NaN, and each block has fences."""

import weakref

import numpy as np

FENCE, POISON = 512, 0xFF


class OutOfMemoryError(MemoryError):
    pass


class Block:
    """It is freed when the last array in it goes."""

    def __init__(self, memory, dlpack_device):
        self.memory, self.size, self.dlpack_device = memory, memory.size, dlpack_device


class Memory:
    def __init__(self, complain):
        self.limit = 1 << 32
        self._complain, self._blocks = complain, {}

    @property
    def used(self):
        return sum(block.size for block in list(self._blocks.values()))

    def allocate(self, nbytes, dlpack_device):
        if self.used + nbytes > self.limit:
            raise OutOfMemoryError(f"Out of memory allocating {nbytes:,} bytes")
        whole = np.full(nbytes + 3 * FENCE, POISON, np.uint8)
        start = FENCE + -whole.ctypes.data % FENCE
        block = Block(whole[start : start + nbytes], dlpack_device)
        self._blocks[whole.ctypes.data + start] = block.memory
        weakref.finalize(block, self._free, whole, start, nbytes).atexit = False
        return block

    def _free(self, whole, start, nbytes):
        if min(whole[:start].min(), whole[start + nbytes :].min()) != POISON:
            self._complain("Something wrote outside a block of memory.")
        self._blocks.pop(whole.ctypes.data + start)[:] = POISON

    def check(self, address, nbytes):
        """These bytes, which must lie in one block."""
        for start, block in list(self._blocks.items()):
            if start <= address and address + nbytes <= start + block.size:
                return block[address - start :][:nbytes]
        raise AssertionError(f"{nbytes} bytes at {address:#x} are not device memory.")
