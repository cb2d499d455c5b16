"""Discrete GPUs as their vendors' management libraries show them, one file per vendor."""
