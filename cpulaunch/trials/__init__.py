"""Timed launches of a script that cannot change its files, for `compare` and `tune`."""
