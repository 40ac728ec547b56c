"""The rendezvous process. It runs under the user's Python, and alone in cpulaunch imports torch."""
