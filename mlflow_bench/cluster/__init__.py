"""Slurm: a job per case, each with a journal of its own that is gathered into the benchmark's."""
