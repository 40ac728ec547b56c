"""`cpulaunch compare`: measures the settings that the user names against each other."""
