"""Giving a forked process the resident memory that it would have if it had started from scratch. Linux only.

A fork leaves out the pages of libraries, so its resident size reads low. It shares all others with its parent, and
pays for a copy at its first write to each, which may fall in a timed step.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import re

_POPULATE_READ, _POPULATE_WRITE = 22, 23  # Of madvise, since Linux 5.14.
_ENTRY_BYTES = 8
# By the top byte of a page's entry in pagemap: present, anonymous and ours alone; present and anything else.
# The second takes in the kernel's page of zeros, which costs nothing until it is written to.
_KINDS = re.compile(rb"(\x81+)|[\x80\x82-\xff]+")

Stretch = tuple[int, int, int]


def resident() -> list[Stretch]:
    """The address, length and advice for each stretch of this process's resident pages."""
    stretches = []
    with open("/proc/self/maps", "rb") as maps, open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        for line in maps.readlines():
            addresses, access = line.split()[:2]
            if access.startswith(b"r") and b"[v" not in line:
                first, end = (int(each, 16) // mmap.PAGESIZE for each in addresses.split(b"-"))
                entries = os.pread(pagemap.fileno(), (end - first) * _ENTRY_BYTES, first * _ENTRY_BYTES)
                for found in _KINDS.finditer(entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES]):
                    advice = _POPULATE_WRITE if found[1] and b"w" in access else _POPULATE_READ
                    stretches.append(((first + found.start()) * mmap.PAGESIZE, len(found[0]) * mmap.PAGESIZE, advice))
    return stretches


def claim(stretches: list[Stretch]) -> bool:
    """Map them all, and copy those that the parent has written to. False if the kernel cannot."""
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    # One that has been freed since it was listed fails, and is not missed.
    return 0 in [madvise(*each) for each in stretches]
