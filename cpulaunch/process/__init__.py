"""Child processes: signals, the process tree, output and ports."""
