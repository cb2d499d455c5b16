import pytest

from mlflow_bench.probes.disturbance import HostReading, disturbances


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (HostReading(10, 1, 0, False), []),
        (HostReading(10, 9, 0, False), ["busy"]),
        (HostReading(0.2, 0.4, 0, False), []),
        (HostReading(10, 0, 500, True), ["swapping", "battery"]),
    ],
)
def test_what_disturbs_a_round_is_named(after, expected):
    found = disturbances(HostReading(0, 0, 0, False), after, cpu_count=2)
    assert len(found) == len(expected)
    assert all(word in message for word, message in zip(expected, found, strict=True))
