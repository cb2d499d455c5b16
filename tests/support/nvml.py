"""Builds and steers the stand-in for NVIDIA's library, whose energy counter moves every 100 ms."""

import ctypes
import os
import subprocess
from pathlib import Path

FIELDS = (
    *("present", "watts", "utilization", "reasons", "mig", "pid_0", "bytes_0", "pid_1", "bytes_1"),
    *("handle_error", "energy_error", "instant_error", "average_error"),
    *("utilization_error", "temperature_error", "processes_error", "true_j", "counter_j", "since_s"),
)
NOT_SUPPORTED, NO_PERMISSION, GPU_IS_LOST = 3, 4, 15


def build(folder):
    library = Path(folder) / "libnvidia-ml.so.1"
    source = Path(__file__).with_name("nvml_stand_in.c")
    subprocess.run([os.environ.get("CC", "cc"), "-shared", "-fPIC", "-o", library, source], check=True)
    return library


def accelerator(index):
    """Card `index` as torch describes it: no `GPU-` before the UUID."""
    return {"kind": "cuda", "name": "Stand-in GPU", "uuid": f"abcdef0{index}-1111-2222-3333-444444444444"}


class StandIn:
    def __init__(self, library, state):
        self.library = ctypes.CDLL(str(library))
        self.library.stand_in_get.restype = ctypes.c_double
        assert self.library.stand_in_open(os.fsencode(state)) == 0
        folders = [str(Path(library).parent), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
        # With these, another process's pynvml finds the same cards.
        self.env = {
            "LD_LIBRARY_PATH": os.pathsep.join(folders),
            "NVML_STAND_IN": str(state),
            "NVML_STAND_IN_LIBRARY": str(library),
        }

    @classmethod
    def from_environment(cls):
        return cls(os.environ["NVML_STAND_IN_LIBRARY"], os.environ["NVML_STAND_IN"])

    def set(self, index, **fields):
        """Card `index` exists from its first `set`."""
        for name, value in {"present": 1, **fields}.items():
            self.library.stand_in_set(index, FIELDS.index(name), ctypes.c_double(value))

    def get(self, index, name):
        return self.library.stand_in_get(index, FIELDS.index(name))
