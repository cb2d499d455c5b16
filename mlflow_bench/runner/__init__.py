"""Starts workers, gives them turns, and enforces time limits."""
