"""Exit statuses."""

DONE = 0
TRIAL_FAILED = 1
BAD_INPUT = 2
GATE_FAILED = 3
INTERRUPTED = 130

OF_BENCHMARK = {"finished": DONE, "failed": TRIAL_FAILED, "interrupted": INTERRUPTED}
