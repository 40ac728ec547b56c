"""`cpulaunch sweep`: many runs of one script, each on cores of its own."""
