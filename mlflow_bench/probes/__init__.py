"""Energy, memory, telemetry and provenance, read from outside the measured process."""
