"""pbsdsh, blaunch and flux as their manuals describe them: `mock_launcher.py FLAVOUR SETUP ARGS...`.

SETUP is JSON: the job's hosts, a line per slot, and the words that enter each host.
"""

import json
import os
import subprocess
import sys

FLAVOUR, SETUP, *ARGS = sys.argv[1:]
SLOTS, ENTER = json.loads(SETUP)
HOSTS = list(dict.fromkeys(SLOTS))


def run(tasks, command, environ, folder):
    started = [
        subprocess.Popen(
            [*ENTER[host], "/usr/bin/env", "-C", folder, *command],
            env={**environ, **own},
            stdin=subprocess.DEVNULL,
        )
        for host, own in tasks
    ]
    return max(process.wait() for process in started)


def pbsdsh(tasks, command):
    """Tasks start in the home folder with a bare environment, and their status is lost."""
    assert os.path.isabs(command[0]), "pbsdsh does not search PATH"
    run(tasks, command, {"PBS_JOBID": os.environ["PBS_JOBID"], "PATH": "/bin"}, os.environ["HOME"])
    return 0


def torque():
    assert ARGS[0] == "-u"
    return pbsdsh([(host, {"PBS_NODENUM": str(number)}) for number, host in enumerate(HOSTS)], ARGS[1:])


def openpbs():
    option, line, separator, *command = ARGS
    assert (option, separator) == ("-n", "--")
    return pbsdsh([(SLOTS[int(line) % len(SLOTS)], {})], command)


def lsf():
    option, host, *command = ARGS
    assert option == "-no-shell" and host in HOSTS
    return run([(host, {})], command, os.environ, os.getcwd())


def flux():
    if ARGS[0] == "getattr":
        return print({"jobid": "f2oLkTLb", "hostlist": ",".join(HOSTS)}[ARGS[1]])
    start = next(index for index, word in enumerate(ARGS) if word.startswith("/"))
    options = dict(word.split("=", 1) for word in ARGS[1:start] if "=" in word)
    hosts = [host for host in HOSTS if host in options["--requires"].removeprefix("host:").split(",")]
    assert ARGS[0] == "run" and options["--nodes"] == options["--ntasks"] == str(len(hosts))
    job = {"FLUX_JOB_ID": "f3", "FLUX_JOB_SIZE": str(len(hosts)), "FLUX_TASK_LOCAL_ID": "0"}
    tasks = [(host, {**job, "FLUX_TASK_RANK": str(rank)}) for rank, host in enumerate(hosts)]
    return run(tasks, ARGS[start:], os.environ, os.getcwd())


sys.exit({"torque": torque, "openpbs": openpbs, "lsf": lsf, "flux": flux}[FLAVOUR]())
