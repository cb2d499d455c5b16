"""NVIDIA cards, through NVML."""

from __future__ import annotations

from collections.abc import Mapping

import pynvml

from mlflow_bench.probes.cards.card import POWER_CAP, Card, Unavailable, attempt

_SLOWDOWNS = {0x4: POWER_CAP, 0x8: "a hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "the power brake"}


def find_cards() -> list[Card]:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        raise Unavailable(
            f"no NVIDIA driver answers ({error}); with an NVIDIA GPU, install the driver, "
            "or start the container with --gpus"
        ) from None
    cards: list[Card] = []
    for index in range(count):
        try:
            cards.append(NvidiaCard(index))
        except pynvml.NVMLError:
            continue  # A scheduler may list cards that belong to other jobs, and deny access to them.
    if not cards:
        raise Unavailable("the NVIDIA driver shows no GPU that this user may open; check nvidia-smi")
    return cards


class NvidiaCard(Card):
    kind = "cuda"
    library = "nvml"

    def __init__(self, index: int) -> None:
        self.index = index
        self._handle = pynvml.nvmlDeviceGetHandleByIndex(index)

    def is_accelerator(self, identity: Mapping[str, str]) -> bool:
        if uuid := identity.get("uuid"):
            return _bare(uuid) == _bare(self.uuid())
        pci = pynvml.nvmlDeviceGetPciInfo(self._handle)
        return identity["pci"].lower() == f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}"

    def name(self) -> str:
        return pynvml.nvmlDeviceGetName(self._handle)

    def uuid(self) -> str:
        return pynvml.nvmlDeviceGetUUID(self._handle)

    def driver(self) -> str:
        return pynvml.nvmlSystemGetDriverVersion()

    def energy_j(self) -> float:
        return pynvml.nvmlDeviceGetTotalEnergyConsumption(self._handle) / 1000

    def instant_power_w(self) -> float:
        [field] = pynvml.nvmlDeviceGetFieldValues(self._handle, [pynvml.NVML_FI_DEV_POWER_INSTANT])
        # A field that failed reads 0, and the call still succeeds.
        if field.nvmlReturn != pynvml.NVML_SUCCESS:
            raise pynvml.NVMLError(field.nvmlReturn)
        return field.value.uiVal / 1000

    def average_power_w(self) -> float:
        return pynvml.nvmlDeviceGetPowerUsage(self._handle) / 1000

    def power_limit_w(self) -> float:
        return pynvml.nvmlDeviceGetEnforcedPowerLimit(self._handle) / 1000

    def utilization_percent(self) -> float:
        return pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu

    def memory_bytes(self) -> tuple[int, int]:
        memory = pynvml.nvmlDeviceGetMemoryInfo(self._handle)
        return memory.used, memory.total

    def temperature_c(self) -> float:
        return pynvml.nvmlDeviceGetTemperature(self._handle, pynvml.NVML_TEMPERATURE_GPU)

    def core_clock_mhz(self) -> float:
        return pynvml.nvmlDeviceGetClockInfo(self._handle, pynvml.NVML_CLOCK_SM)

    def memory_clock_mhz(self) -> float:
        return pynvml.nvmlDeviceGetClockInfo(self._handle, pynvml.NVML_CLOCK_MEM)

    def process_bytes(self) -> dict[int, int | None]:
        return {each.pid: each.usedGpuMemory for each in pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)}

    def slowed_by(self) -> set[str]:
        reasons = attempt(lambda: pynvml.nvmlDeviceGetCurrentClocksEventReasons(self._handle))
        if reasons is None:  # Older drivers have it under this name.
            reasons = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._handle)
        return {cause for bit, cause in _SLOWDOWNS.items() if reasons & bit}

    def is_partitioned(self) -> bool:
        return pynvml.nvmlDeviceGetMigMode(self._handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE


def _bare(uuid: str) -> str:
    """NVML writes `GPU-` before a UUID, and torch does not."""
    return uuid.lower().removeprefix("gpu-")
