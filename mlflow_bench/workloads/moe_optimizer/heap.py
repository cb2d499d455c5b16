"""Keeping freed memory in the process, as a GPU's caching allocator does.

glibc hands AdamW's large temporaries back to the kernel or not, depending on what else is on the heap. When it does,
each step pays for their page faults, and that can outweigh the layout.
"""

from __future__ import annotations

import ctypes
import platform

from mlflow_bench import Refusal

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def keep_freed_memory(wanted: bool | None, on_cpu: bool) -> bool:
    """Whether it is in effect. None asks for it wherever it applies."""
    applies = on_cpu and platform.libc_ver()[0] == "glibc"
    if wanted is False or (wanted is None and not applies):
        return False
    libc = ctypes.CDLL(None)
    if applies and libc.mallopt(_M_MMAP_MAX, 0) and libc.mallopt(_M_TRIM_THRESHOLD, -1):
        return True
    raise Refusal("keep_freed_memory needs the CPU and glibc's malloc; set it to false")
