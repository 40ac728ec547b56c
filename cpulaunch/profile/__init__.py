"""`cpulaunch.toml`: the settings that `tune` found, by script and kind of machine."""
