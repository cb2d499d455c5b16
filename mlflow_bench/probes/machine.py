"""Provenance of the whole machine."""

from mlflow_bench.probes import gpu, host


def facts() -> dict[str, str]:
    found = host.facts()
    for index, card in enumerate(gpu.inventory()):
        found |= {f"accelerator.{index}.{name}": value for name, value in card.items()}
    return found
