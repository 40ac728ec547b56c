"""Python imports this at start-up, because this folder is on PYTHONPATH or cpulaunch.pth has added it.

Any Python that the job starts gets here, however old, so the syntax stays plain.
"""

import os
import sys


def _is_launcher():
    # type: () -> bool
    """A cpulaunch inside a job makes its own plan, and must see the job's variables untouched."""
    argv = getattr(sys, "orig_argv", None) or getattr(sys, "argv", [""])
    as_module = argv[1:3] == ["-m", "cpulaunch"]
    return as_module or any(os.path.basename(word) == "cpulaunch" for word in argv[:2])


def _is_main_interpreter():
    # type: () -> bool
    """A subinterpreter runs this file again, and aborts the process if it ends with a thread of ours alive."""
    import _signal  # type: ignore[import-not-found]

    try:
        _signal.set_wakeup_fd(_signal.set_wakeup_fd(-1))
    except ValueError:
        return False
    return True


def _activate(folder):
    # type: (str) -> None
    from importlib.machinery import ModuleSpec, SourceFileLoader

    loader = SourceFileLoader("_cpulaunch_hook", os.path.join(folder, "__init__.py"))
    module = type(sys)(loader.name)
    module.__spec__ = ModuleSpec(loader.name, loader, is_package=True)
    module.__path__ = [folder]
    sys.modules[loader.name] = module
    loader.exec_module(module)
    module.activate()


def _start():
    # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.normpath(path) != here]
    try:
        if sys.hexversion < 0x03090000:
            if any(os.path.isdir(os.path.join(path, "torch")) for path in sys.path):  # else it is only a tool
                raise RuntimeError("it needs Python 3.9 or newer")
        elif "_cpulaunch_hook" not in sys.modules and _is_main_interpreter() and not _is_launcher():
            _activate(os.path.dirname(here))
    except Exception as error:
        if sys.stderr:
            sys.stderr.write("cpulaunch: running without its hook: " + repr(error) + "\n")
    # This module hides the user's or the distribution's own, so run that one now.
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


_start()
