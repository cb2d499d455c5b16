"""Which sensors count, and what happens when they fail. NVIDIA goes through the real pynvml."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from mlflow_bench import Refusal
from mlflow_bench.probes.energy import rapl, sensors
from mlflow_bench.probes.energy.sensors import open_sensors
from mlflow_bench.results.energy import energy_summary
from tests.support.amdsmi import FakeAmdSmi
from tests.support.nvml import GPU_IS_LOST, NO_PERMISSION, NOT_SUPPORTED, accelerator

RANGE_UJ = 262_143_328_850


def add_zone(folder, name, energy_uj=0):
    path = rapl.POWERCAP / folder
    if not path.exists():
        path.mkdir(parents=True)
        (path / "name").write_text(f"{name}\n")
        (path / "max_energy_range_uj").write_text(f"{RANGE_UJ}\n")
    (path / "energy_uj").unlink(missing_ok=True)  # Much quicker than truncating it, on some file systems.
    (path / "energy_uj").write_text(f"{energy_uj % RANGE_UJ}\n")


def measure(found, accelerators, at=lambda now_s: None):
    """Ten steps in 5 simulated seconds. `at` puts the sensors in their state for each moment."""
    meter, now_s = found.meter(accelerators), 0.0
    meter._clock = lambda: now_s
    for poll in range(101):
        now_s = poll / 20
        at(now_s)
        meter.sample()
    window = {"label": "step", "minus": None, "start_s": 0.0, "end_s": 5.0, "count": 10}
    return energy_summary([meter.report([window] if meter.active else [])])


@pytest.fixture
def cards(nvml):
    """Three cards that draw 100, 200 and 400 W by the simulated clock, with `cards(now_s)`."""

    def at(now_s):
        for index in range(3):
            nvml.set(index, since_s=1e15, counter_j=1e6 + 100 * 2**index * now_s, utilization=20 * (index + 1))

    at(0)
    return at


@pytest.mark.parametrize(
    ("visible", "power_w", "percent"),
    [([2, 0], 500, 40), ([1], 200, 40), ([2, 2, 2], 400, 60)],
    ids=["reordered", "one", "three ranks on one card"],
)
def test_only_the_trials_cards_count(cards, monkeypatch, visible, power_w, percent):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, visible)))
    summary = measure(open_sensors("auto"), [accelerator(index) for index in visible], cards)
    assert summary.metrics["power_w"] == pytest.approx(power_w)
    assert summary.metrics["energy_j_per_step"] == pytest.approx(power_w / 2)
    assert summary.metrics["gpu_utilization_percent"] == pytest.approx(percent)
    assert summary.source == "nvml counter (the trial's GPUs)"
    assert {key for key in summary.metrics if key.endswith("power_w")} == {
        "power_w",
        *(f"sensor/nvml_{index}_power_w" for index in visible),
    }


@pytest.mark.parametrize("spell", [str, str.upper, "GPU-{}".format])
def test_cards_given_as_uuids(cards, monkeypatch, spell):
    uuid = accelerator(1)["uuid"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"GPU-{uuid}")
    summary = measure(open_sensors("auto"), [accelerator(1) | {"uuid": spell(uuid)}], cards)
    assert summary.metrics["power_w"] == pytest.approx(200)


def test_a_card_with_no_uuid_is_found_by_its_address(cards):
    summary = measure(open_sensors("auto"), [{"kind": "cuda", "name": "GPU", "pci": "0000:a2:00"}], cards)
    assert summary.metrics["power_w"] == pytest.approx(400)


@pytest.mark.parametrize("stranger", [accelerator(7) | {"pci": "0000:a1:00"}, {"kind": "cuda", "name": "GPU"}])
def test_an_unmatched_gpu_means_no_total(cards, stranger):
    summary = measure(open_sensors("auto"), [accelerator(0), stranger], cards)
    assert summary.metrics == {}
    assert "matches none" in summary.reason


def test_a_mig_card_counts_only_when_named(nvml, cards):
    nvml.set(0, mig=1)
    assert "MIG" in measure(open_sensors("auto"), [accelerator(0)], cards).reason
    assert measure(open_sensors("nvml:0"), [accelerator(0)], cards).metrics["power_w"] == pytest.approx(100)


def test_a_card_of_another_job_is_passed_over(nvml, cards):
    nvml.set(0, handle_error=NO_PERMISSION)
    assert measure(open_sensors("auto"), [accelerator(1)], cards).metrics["power_w"] == pytest.approx(200)


@pytest.mark.parametrize(
    ("errors", "method"),
    [({}, "integrated average power"), ({"average_error": NOT_SUPPORTED}, "integrated power")],
)
def test_a_card_with_no_counter_has_its_power_integrated(nvml, errors, method):
    nvml.set(0, watts=250, energy_error=NOT_SUPPORTED, **errors)
    summary = measure(open_sensors("auto"), [accelerator(0)])
    assert summary.metrics["energy_j_per_step"] == pytest.approx(125)
    assert summary.source == f"nvml {method} (the trial's GPUs)"


def test_a_card_that_supports_nothing(nvml):
    nvml.set(0, watts=250, energy_error=NOT_SUPPORTED, instant_error=NOT_SUPPORTED, average_error=NOT_SUPPORTED)
    assert "neither energy nor power" in measure(open_sensors("auto"), [accelerator(0)]).reason
    for spec in ("nvml", "nvml:0"):
        with pytest.raises(Refusal, match="cannot be read: this card reports neither"):
            open_sensors(spec)


def test_unsupported_utilisation_costs_only_that_value(nvml, cards):
    nvml.set(0, utilization_error=NOT_SUPPORTED)
    metrics = measure(open_sensors("auto"), [accelerator(0), accelerator(1)], cards).metrics
    assert metrics["power_w"] == pytest.approx(300)
    assert "gpu_utilization_percent" not in metrics


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda now_s: {"energy_error": GPU_IS_LOST}, "nvml:1 failed during the trial (GPU is lost)"),
        (lambda now_s: {"counter_j": now_s}, "went backwards"),
        (lambda now_s: {"counter_j": 2e6}, "too few new readings"),
        (lambda now_s: {"counter_j": 1e9 * now_s}, "impossible"),
    ],
    ids=["lost", "reset", "stuck", "absurd"],
)
def test_a_sensor_that_fails_midway_leaves_no_partial_total(nvml, cards, fault, reason):
    def at(now_s):
        cards(now_s)
        if now_s > 2:
            nvml.set(1, **fault(now_s))

    summary = measure(open_sensors("auto"), [accelerator(0), accelerator(1)], at)
    assert reason in summary.reason
    assert summary.source is None
    assert summary.metrics == pytest.approx({"sensor/nvml_0_power_w": 100, "sensor/nvml_0_energy_j_per_step": 50})


def test_idle_power_is_read_before_the_trials(nvml, monkeypatch):
    monkeypatch.setattr(sensors, "_IDLE_S", 1.0)
    nvml.set(0, watts=70, energy_error=NOT_SUPPORTED)
    nvml.set(1, watts=55, energy_error=NOT_SUPPORTED)
    found = open_sensors("auto")
    found.measure_idle()
    nvml.set(1, watts=300)
    metrics = measure(found, [accelerator(1)]).metrics
    assert (metrics["idle_power_w"], metrics["power_w"]) == pytest.approx((55, 300))


def two_sockets(now_s):
    """150 W in all. The first package wraps at 2 s, and the memory at 4 s."""
    add_zone("intel-rapl:0", "package-0", round(80e6 * (now_s - 2)))
    add_zone("intel-rapl:0:0", "core", round(60e6 * now_s))
    add_zone("intel-rapl:0:1", "dram", round(20e6 * (now_s - 4)))
    add_zone("intel-rapl:1", "package-1", round(50e6 * now_s))
    add_zone("intel-rapl:2", "psys", round(300e6 * now_s))
    add_zone("intel-rapl-mmio:0", "package-0", round(80e6 * now_s))


def test_rapl_wraps_and_counts_no_zone_twice(nvml):
    two_sockets(0)
    summary = measure(open_sensors("auto"), [], two_sockets)
    assert summary.metrics["power_w"] == pytest.approx(150)
    assert summary.source == "rapl package+dram (whole host)"


def test_rapl_is_beside_a_gpu_trials_total_unless_it_is_named(cards):
    def at(now_s):
        cards(now_s)
        two_sockets(now_s)

    at(0)
    auto = measure(open_sensors("auto"), [accelerator(0)], at)
    assert (auto.metrics["power_w"], auto.metrics["sensor/rapl_host_power_w"]) == pytest.approx((100, 150))
    at(0)
    named = measure(open_sensors(" RAPL, nvml:0,nvml:0,"), [accelerator(0)], at)
    assert named.metrics["power_w"] == pytest.approx(250)
    assert named.source == "nvml:0 counter + rapl package+dram (whole host)"
    at(0)
    assert measure(open_sensors("nvml,nvml:1"), [], at).metrics["power_w"] == pytest.approx(700)


def test_the_failure_of_a_sensor_that_does_not_count_keeps_the_total(cards):
    def at(now_s):
        cards(now_s)
        (rapl.POWERCAP / "intel-rapl:0/energy_uj").unlink(missing_ok=True)

    two_sockets(0)
    metrics = measure(open_sensors("auto"), [accelerator(0)], at).metrics
    assert metrics["power_w"] == pytest.approx(100)
    assert "sensor/rapl_host_power_w" not in metrics


def test_rapl_without_permission(nvml, monkeypatch):
    two_sockets(0)
    (rapl.POWERCAP / "intel-rapl:1/energy_uj").chmod(0)
    if os.geteuid() == 0:  # Root reads any file, so the kernel's answer has to be played.
        read_text = Path.read_text

        def as_a_user(path):
            if not path.stat().st_mode & 0o444:
                raise PermissionError(path)
            return read_text(path)

        monkeypatch.setattr(Path, "read_text", as_a_user)
    [(readable, fix)] = [row[1:] for row in open_sensors("auto").status() if row[0] == "rapl"]
    assert not readable and "sudo chmod" in fix
    assert measure(open_sensors("auto"), []).metrics == {}
    with pytest.raises(Refusal, match="only root may read RAPL"):
        open_sensors("rapl")


def test_an_idle_gpu_is_not_a_cpu_trials_energy(cards):
    found = open_sensors("auto")
    assert not found.meter([]).active
    assert "no sensor for the CPU" in measure(found, [], cards).reason


def test_rapl_is_not_a_gpu_trials_energy(nvml):
    two_sockets(0)
    summary = measure(open_sensors("auto"), [accelerator(0)], two_sockets)
    assert summary.metrics == {}
    assert "no sensor for the trial's GPU" in summary.reason


def test_none_reads_nothing(cards):
    assert open_sensors("None").status() == []
    assert measure(open_sensors("none"), [accelerator(0)], cards).reason == "sensors=none"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("nvlm:0", "did you mean 'nvml'"),
        ("nvml:5", "this host has nvml:0, nvml:1, nvml:2"),
        ("nvml:", "there is no sensor nvml:"),
        ("rapl", "shows no RAPL counters"),
        ("amd:0", "amdsmi is not installed"),
        ("auto,rapl", "must be auto, none, or a list"),
        (" , ", "must be auto, none, or a list"),
    ],
)
def test_a_sensor_that_cannot_be_read_is_refused(cards, spec, message):
    with pytest.raises(Refusal, match=message):
        open_sensors(spec)


@pytest.mark.parametrize(
    ("counter_w", "method"), [(300, "counter"), (4e6, "integrated power"), (0, "integrated power")]
)
def test_amd_counts_energy_unless_its_counter_is_impossible(install, monkeypatch, counter_w, method):
    smi = FakeAmdSmi(counter_w)
    install("amdsmi", smi)
    monkeypatch.setattr(
        "mlflow_bench.probes.energy.source.time", SimpleNamespace(monotonic=lambda: smi.now_s, sleep=smi.move_to)
    )
    used = {"kind": "rocm", "name": "MI300X", "uuid": "not amdsmi's", "pci": "0000:c1:00"}
    summary = measure(open_sensors("auto"), [used], smi.move_to)
    assert summary.metrics["sensor/amd_1_power_w"] == summary.metrics["power_w"] == pytest.approx(300)
    assert summary.source == f"amd {method} (the trial's GPUs)"


@pytest.mark.parametrize("accelerators", [[], [{"kind": "apple", "name": "Apple GPU"}]])
def test_apple_covers_the_host_with_the_parts_that_the_chip_reports(install, accelerators):
    report = SimpleNamespace(cpu_total_mj=0, gpu_mj=0, gpu_sram_mj=None, dram_mj=None)
    monitor = SimpleNamespace(get_cumulative_energy=lambda: report)
    install("zeus_apple_silicon", SimpleNamespace(AppleEnergyMonitor=lambda: monitor))

    def at(now_s):
        report.cpu_total_mj, report.gpu_mj = round(8000 * now_s), round(22000 * now_s)

    summary = measure(open_sensors("auto"), accelerators, at)
    assert summary.metrics["power_w"] == pytest.approx(30)
    assert summary.source == "apple cpu+gpu (whole host)"
    report.gpu_mj = None
    with pytest.raises(Refusal, match="GPU energy is not reported"):
        open_sensors("apple")
