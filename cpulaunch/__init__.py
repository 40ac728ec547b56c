"""The launcher for PyTorch training on CPUs. Scripts may use the names of `cpulaunch.stopping`."""

__version__ = "0.2.0"


def __getattr__(name: str) -> object:
    # Lazy, since every launch imports this package. Submodules are left to the import system.
    if not name.startswith("_") and name != "stopping":
        from importlib import import_module

        stopping = import_module(".stopping", __name__)
        if name in stopping.__all__:
            return getattr(stopping, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
