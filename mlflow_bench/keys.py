"""What a metric's key says about it."""

FEWEST_EARLIER = 3  # Runs that it takes to gate against history.
TAGGED_PACKAGES = ("torch", "transformers", "mlx", "mlx-lm", "tensorrt-llm", "speculators", "flash-attn", "numpy")
_HIGHER = ("_per_s", "mfu")
_LOWER = ("_ms", "_mib", "_j", "_j_per_step", "_j_per_token", "cpu_s_per_step", "_ms_min", "_ms_median")


def lower_is_better(key: str) -> bool | None:
    """None for a value that gets no verdict, such as a loss, a count or a power."""
    if key.endswith(_HIGHER):
        return False
    return True if key.endswith(_LOWER) else None


def is_energy(key: str) -> bool:
    return key.endswith(("_j", "_j_per_step", "_j_per_token", "power_w"))


def spell(value: object) -> str:
    """A parameter's one canonical spelling."""
    if isinstance(value, (list, tuple)):
        return ",".join(map(spell, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def case_label(values: dict[str, object]) -> str:
    return ", ".join(f"{name}={spell(value)}" for name, value in values.items())
