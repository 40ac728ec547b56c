"""A program for the script's Python: runs a notebook's cells in IPython's shell, as a kernel does.

Unlike a kernel's, this process is the job's own, so output is live, and signals, ranks and exit statuses work as ever.
"""

import os
import sys
import warnings
from importlib import import_module

_HERE = os.path.dirname(os.path.realpath(__file__))  # Python puts it on the path, where our modules would hide theirs


def main() -> None:
    del sys.argv[0]
    path = os.path.abspath(sys.argv[0])
    sys.path[:] = [os.path.dirname(path), *(folder for folder in sys.path if folder != _HERE)]
    try:
        shells, nbformat = import_module("IPython.terminal.interactiveshell"), import_module("nbformat")
    except ImportError:
        fix = f"run `{sys.executable} -m pip install ipython nbformat`"
        sys.exit(f"cpulaunch: a notebook needs Jupyter's tools; {fix}")
    try:
        cells = [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    except Exception:  # nbformat has no one class for them
        sys.exit(f"cpulaunch: {sys.argv[0]!r} is no valid notebook; save it again from Jupyter")
    os.chdir(os.path.dirname(path))
    # The history is one SQLite file in the home, which the ranks and nodes would fight over.
    config = import_module("traitlets.config").Config(HistoryManager={"enabled": False})
    shell = shells.TerminalInteractiveShell.instance(config=config, colors="nocolor", simple_prompt=True)
    warnings.filterwarnings("ignore", "To exit: use")
    for cell in cells:
        result = shell.run_cell(cell, store_history=True)
        if isinstance(result.error_in_exec, (SystemExit, KeyboardInterrupt)):
            raise result.error_in_exec
        if not result.success:
            sys.exit(1)


if __name__ == "__main__":
    main()
