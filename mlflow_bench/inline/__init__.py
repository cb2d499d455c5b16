"""Measuring a loop in the user's own process: `track`, and the callback for the transformers Trainer."""
