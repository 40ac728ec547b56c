"""The commands: parse, call, print."""

# Each is a function in the module of its name.
COMMANDS = ("run", "plan", "topo", "env", "compare", "tune", "sweep", "watch", "doctor", "batch", "kernel")
HELP_FLAGS = ("--help", "--help-all")
COMPLETION_FLAGS = ("--install-completion", "--show-completion")
