"""Mocks of the commands of Torque, OpenPBS, LSF and Flux, after their manuals.

Run as `mock_commands.py FOLDER SCHEDULER COMMAND ARGS...`. Each job is a JSON file in FOLDER.
"""

import getopt
import json
import os
import re
import shlex
import sys

folder, scheduler, command, *args = sys.argv[1:]


def path_of(job_id):
    return os.path.join(folder, re.match(r"f?(\d+)", job_id)[1] + ".json")


def load(job_id):
    with open(path_of(job_id)) as file:
        return json.load(file)


def store(job):
    with open(path_of(job["id"]) + ".new", "w") as file:
        json.dump(job, file)
    os.replace(file.name, path_of(job["id"]))


def submit(id_format, **job):
    if os.path.exists(os.path.join(folder, "refuse")):
        sys.exit(f"{command}: submit error\n(Job exceeds queue resource limits)")
    job["id"] = id_format.format(1 + sum(name.endswith(".json") for name in os.listdir(folder)))
    store({"queued": True, "cwd": os.getcwd(), **job})
    return job["id"]


def directives(script, prefix):
    lines = [line[len(prefix) :] for line in script.split("\n") if line.startswith(prefix)]
    return [word for line in lines for word in shlex.split(line)]


def qsub():
    if args == ["--version"]:
        return print("pbs_version = 23.06.06") if scheduler == "openpbs" else print("Version: 6.1.3", file=sys.stderr)
    spec = "N:S:j:l:q:A:v:W:" + ("n" if scheduler == "torque" else "")
    given, operands = getopt.getopt(args, spec)
    with open(operands[0] if operands else 0) as file:
        script = file.read()
    options, resources = {}, {}
    for flag, value in getopt.getopt(directives(script, "#PBS"), spec)[0] + given:
        if flag == "-l":
            resources.update(item.split("=", 1) for item in value.split(","))
        options[flag] = value
    if "select" in resources and {"ncpus", "mem", "nodes"} & set(resources):
        sys.exit('qsub: "-lresource=" cannot be used with "select" or "place"')
    if "nodect" in resources:
        sys.exit("qsub: Cannot set attribute, read only or insufficient permission  Resource_List.nodect")
    pairs = (item.partition("=") for item in options.get("-v", "").split(",") if item)
    env = {name: value if equals else os.environ[name] for name, equals, value in pairs}
    after = options.get("-W", "").partition("depend=afterany:")[2]
    print(submit("{}.head", script=script, options=options, resources=resources, env=env, after=after))


def qstat():
    job = load(args[1])
    resources = {**job["resources"], "nodect": 1, **({"ncpus": 2} if "select" in job["resources"] else {})}
    attributes = {
        "Job_Name": job["options"].get("-N", "STDIN"),
        "resources_used.walltime": "00:00:00",
        "queue": job["options"].get("-q", "batch"),
        **({"Account_Name": job["options"]["-A"]} if "-A" in job["options"] else {}),
        **{f"Resource_List.{name}": value for name, value in resources.items()},
        "Variable_List": ",".join(f"{k}={v}" for k, v in {"PBS_O_WORKDIR": job["cwd"], **job["env"]}.items()),
    }
    print(f"Job Id: {job['id']}")
    for name, value in attributes.items():
        print("\n\t".join(re.findall(".{1,78}", f"    {name} = {value}")))


def bsub():
    script = sys.stdin.read()
    options = dict(getopt.getopt(directives(script, "#BSUB") + args, "J:o:n:R:xW:q:P:rQ:")[0])
    job_id = submit("{}", script=script, options=options, env=dict(os.environ))
    print(f"Job <{job_id}> is submitted to default queue <normal>.")


def bjobs():
    assert args[:3] == ["-noheader", "-o", "time_left"]
    limit = load(args[3])["options"].get("-W")
    if limit is None:
        return print("-")
    hours, minutes = divmod(sum(int(part) * unit for part, unit in zip(limit.split(":"), (60, 1))) - 1, 60)
    print(f"{hours}:{minutes:02} L")


def brequeue():
    store({**load(args[0]), "queued": True})
    print(f"Job <{args[0]}> is being requeued")


def flux():
    own = os.environ.get("MOCK_JOB")
    if args == ["batch"]:
        script = sys.stdin.read()
        names = [
            "job-name=",
            "nodes=",
            "exclusive",
            "nslots=",
            "cores-per-slot=",
            "time-limit=",
            "queue=",
            "setattr=",
            "signal=",
        ]
        options = dict(getopt.getopt(directives(script, "# flux:"), "", names)[0])
        duration = int(options.get("--time-limit", "0s")[:-1])
        print(submit("f{}", script=script, duration=duration, env=dict(os.environ), after=""))
    elif args == ["getattr", "jobid"]:
        print(own)
    elif args == ["job", "timeleft"]:
        print(load(own)["duration"] or 2**32 - 1)
    elif args == ["--parent", "job", "info", "--original", own, "jobspec"]:
        job = load(own)
        system = {"duration": job["duration"], "environment": job["env"], "cwd": job["cwd"]}
        print(json.dumps({"attributes": {"system": {**system, "files": {"script": {"data": job["script"]}}}}}))
    elif args == ["--parent", "job", "submit"]:
        system = json.load(sys.stdin)["attributes"]["system"]
        after = "".join(item["value"] for item in system.get("dependencies", []) if item["scheme"] == "afterany")
        job = {
            "script": system["files"]["script"]["data"],
            "duration": system["duration"],
            "cwd": system["cwd"],
        }
        print(submit("f{}", env=system["environment"], after=after, **job))
    else:
        sys.exit(f"flux: cannot do {args}")


{"qsub": qsub, "qstat": qstat, "bsub": bsub, "bjobs": bjobs, "brequeue": brequeue, "flux": flux}[command]()
