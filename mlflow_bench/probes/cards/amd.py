"""AMD cards, through the `amdsmi` package of ROCm."""

from __future__ import annotations

import io
from collections.abc import Mapping
from contextlib import redirect_stdout
from importlib import import_module
from typing import Any

from mlflow_bench.probes.cards.card import MIB, Card, Unavailable


def find_cards() -> list[Card]:
    try:
        # Without its C library the package prints advice, and then fails with any kind of error.
        with redirect_stdout(io.StringIO()):
            smi = import_module("amdsmi")
        smi.amdsmi_init()
        handles = smi.amdsmi_get_processor_handles()
    except Exception as error:
        cause = "is not installed" if isinstance(error, ModuleNotFoundError) else f"did not start ({error})"
        raise Unavailable(f"amdsmi {cause}; with an AMD GPU, pip install /opt/rocm/share/amd_smi") from None
    if not handles:
        raise Unavailable("amdsmi shows no GPU; check amd-smi list")
    return [AmdCard(smi, index, handle) for index, handle in enumerate(handles)]


class AmdCard(Card):
    kind = "rocm"
    library = "amd"
    counter_is_reliable = False

    def __init__(self, smi: Any, index: int, handle: object) -> None:
        self.index = index
        self._smi = smi
        self._handle = handle

    def is_accelerator(self, identity: Mapping[str, str]) -> bool:
        # HIP and amdsmi give one card different UUIDs, so only the PCI address can match.
        address = self._smi.amdsmi_get_gpu_device_bdf(self._handle).partition(".")[0]
        return identity["pci"].lower() == address.lower()

    def name(self) -> str:
        return _known(self._smi.amdsmi_get_gpu_asic_info(self._handle)["market_name"])

    def uuid(self) -> str:
        return self._smi.amdsmi_get_gpu_device_uuid(self._handle)

    def driver(self) -> str:
        return _known(self._smi.amdsmi_get_gpu_driver_info(self._handle)["driver_version"])

    def energy_j(self) -> float:
        count = self._smi.amdsmi_get_energy_count(self._handle)
        return count["energy_accumulator"] * count["counter_resolution"] / 1e6

    def instant_power_w(self) -> float:
        return self._power_w("current_socket_power")

    def average_power_w(self) -> float:
        return self._power_w("average_socket_power")

    def power_limit_w(self) -> float:
        return _known(self._smi.amdsmi_get_power_cap_info(self._handle)["power_cap"] or "N/A") / 1e6

    def utilization_percent(self) -> float:
        return _known(self._smi.amdsmi_get_gpu_activity(self._handle)["gfx_activity"])

    def memory_bytes(self) -> tuple[int, int]:
        usage = self._smi.amdsmi_get_gpu_vram_usage(self._handle)
        return _known(usage["vram_used"]) * MIB, _known(usage["vram_total"]) * MIB

    def temperature_c(self) -> float:
        smi = self._smi
        sensor, metric = smi.AmdSmiTemperatureType.HOTSPOT, smi.AmdSmiTemperatureMetric.CURRENT
        return smi.amdsmi_get_temp_metric(self._handle, sensor, metric)

    def core_clock_mhz(self) -> float:
        return _known(self._smi.amdsmi_get_clock_info(self._handle, self._smi.AmdSmiClkType.GFX)["clk"])

    def memory_clock_mhz(self) -> float:
        return _known(self._smi.amdsmi_get_clock_info(self._handle, self._smi.AmdSmiClkType.MEM)["clk"])

    def process_bytes(self) -> dict[int, int | None]:
        held = {
            each["pid"]: each["memory_usage"]["vram_mem"]
            for each in self._smi.amdsmi_get_gpu_process_list(self._handle)
        }
        # A process that has opened the driver may be listed under cards that it does not use.
        return {pid: size for pid, size in held.items() if size}

    def _power_w(self, field: str) -> float:
        # A card with no such reading gives "N/A", or 0.
        return _known(self._smi.amdsmi_get_power_info(self._handle)[field] or "N/A")


def _known(value: Any) -> Any:
    if value == "N/A":
        raise Unavailable("the card does not report it")
    return value
