"""Runs snippets in forks of one Python, which pays for importing torch once.

python forked.py CASES.json SETUP: writes each case's status to stdout as JSON, and its stderr to NAME.err.
"""

import atexit
import json
import os
import sys
import textwrap
import traceback
from pathlib import Path

import torch
import torch._dynamo  # the first optimizer would import it, in every fork

if __name__ == "__main__":
    statuses = {}
    for name, code in json.loads(Path(sys.argv[1]).read_text()).items():
        if pid := os.fork():
            statuses[name] = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            continue
        os.dup2(os.open(f"{name}.err", os.O_WRONLY | os.O_CREAT), 2)
        os.dup2(2, 1)
        path = Path(f"{name}.py")
        path.write_text(textwrap.dedent(code).strip())
        scope = {"torch": torch, "nn": torch.nn, "dist": torch.distributed, "__name__": "__main__"}
        exec(sys.argv[2], scope)
        status = 0
        try:
            exec(compile(path.read_text(), path, "exec"), scope)
        except Exception as error:
            traceback.print_exc()
            status, sys.last_value = 1, error
        atexit._run_exitfuncs()
        os._exit(status)  # unloading torch would take a second
    print(json.dumps(statuses))
