"""One module for each command, and the flow that those which run benchmarks share."""

from enum import IntEnum


class Exit(IntEnum):
    DONE = 0
    TRIAL_FAILED = 1
    BAD_INPUT = 2
    GATE_FAILED = 3
    INTERRUPTED = 130
