"""The built-in workloads. They use only the public API."""
