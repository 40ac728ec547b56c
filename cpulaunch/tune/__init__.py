"""`cpulaunch tune`: searches for the fastest settings, and confirms them."""
