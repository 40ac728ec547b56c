"""Measuring settings against each other: `compare` and `tune`."""
