"""Batch schedulers, a module each with a line in `registry`, and the launchers that may run above us."""
