"""How a kernel fails."""

import enum


class Fault(enum.IntEnum):
    """What a kernel reports when it cannot finish."""

    STOPPED = 1
    BAD_INDEX = 2
    ZERO_DIVISOR = 3
    NO_MEMORY = 4
    BAD_CLASS = 5
    FAILED_ASSERTION = 6
    #: No fault: the head of a loop says that there is no further iteration.
    LOOP_IS_OVER = -1


class LinkError(Exception):
    """A kernel calls a routine that this process lacks, as float16 does on some processors."""
