"""A stand-in for the `amdsmi` package, with the names, shapes and units of its version 7.0."""

from types import SimpleNamespace


class FakeAmdSmi:
    """Two cards at 300 W by their own reading, whose counters rise at `counter_w`."""

    AmdSmiClkType = SimpleNamespace(GFX=0, MEM=4)
    AmdSmiTemperatureType = SimpleNamespace(HOTSPOT=1)
    AmdSmiTemperatureMetric = SimpleNamespace(CURRENT=0)

    def __init__(self, counter_w=300):
        self.counter_w = counter_w
        self.now_s = 0.0

    def move_to(self, now_s):
        self.now_s = now_s

    def amdsmi_init(self):
        pass

    def amdsmi_get_processor_handles(self):
        return ["0000:c0:00.0", "0000:c1:00.0"]

    def amdsmi_get_gpu_device_bdf(self, handle):
        return handle

    def amdsmi_get_energy_count(self, handle):
        count = 10**9 + round(self.counter_w * self.now_s * 1e6 / 15.3)
        return {"energy_accumulator": count, "counter_resolution": 15.3, "timestamp": 0}

    def amdsmi_get_power_info(self, handle):
        return {"current_socket_power": 300, "average_socket_power": "N/A"}

    def amdsmi_get_power_cap_info(self, handle):
        return {"power_cap": 750_000_000}

    def amdsmi_get_gpu_asic_info(self, handle):
        return {"market_name": "AMD Instinct MI300X"}

    def amdsmi_get_gpu_driver_info(self, handle):
        return {"driver_version": "N/A"}

    def amdsmi_get_gpu_activity(self, handle):
        return {"gfx_activity": 88}

    def amdsmi_get_gpu_vram_usage(self, handle):
        return {"vram_total": 196_000, "vram_used": 49_000}

    def amdsmi_get_temp_metric(self, handle, sensor_type, metric):
        return 70

    def amdsmi_get_clock_info(self, handle, clock_type):
        return {"clk": {0: 2100, 4: "N/A"}[clock_type]}

    def amdsmi_get_gpu_process_list(self, handle):
        return [{"pid": pid, "memory_usage": {"vram_mem": size}} for pid, size in ((41, 2**30), (42, 0))]
