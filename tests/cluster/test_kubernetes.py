"""Pods as network namespaces, each with a CPU limit of its own and the variables that its manifest gives it."""

import contextlib

import pytest
import yaml

from tests.cgroups import limited
from tests.running import CPUS, REPOSITORY


def manifest(name):
    return list(yaml.safe_load_all((REPOSITORY / "examples" / "kubernetes" / name).read_text()))


def train_job():
    (job,) = manifest("trainjob.yaml")
    trainer = job["spec"]["trainer"]
    shared = {"PET_NNODES": str(trainer["numNodes"]), "PET_NPROC_PER_NODE": "auto", "PET_MASTER_PORT": "29621"}
    return trainer["command"], [{**shared, "PET_MASTER_ADDR": "n1", "PET_NODE_RANK": str(pod)} for pod in range(2)]


def indexed_job():
    service, job = manifest("indexed-job.yaml")
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    shared = {variable["name"]: variable["value"] for variable in container["env"]}
    assert pod["subdomain"] == service["metadata"]["name"]
    assert shared["PET_MASTER_ADDR"] == f"{job['metadata']['name']}-0.{pod['subdomain']}"
    pods = range(job["spec"]["completions"])
    return container["command"], [{**shared, "PET_MASTER_ADDR": "n1", "JOB_COMPLETION_INDEX": str(pod)} for pod in pods]


@pytest.mark.parametrize(("kind", "script"), [(train_job, "total()"), (indexed_job, "None")])
def test_pods_form_one_world_within_their_limits(runs, hosts, kind, script):
    command, pods = kind()
    assert (command[0], command[-1]) == ("cpulaunch", "train.py")
    runs.script(f"report(f'rank{{RANK}}', dict(facts(), total={script}))")
    with contextlib.ExitStack() as stack:
        started = []
        for host, variables in reversed(list(zip(["n1", "n2"], pods))):  # the master comes last
            inside = [*stack.enter_context(limited(cpus=1.5)), *hosts.enter(host)]
            env = {**variables, "KUBERNETES_SERVICE_HOST": "api"}
            started.append(runs.launch(*command[1:-1], "job.py", on=inside, env=env))
        for run in started:
            run.succeeds()
    for number, host in enumerate(["n1", "n2"]):
        rank = runs.value(f"rank{number}")
        assert (rank["host"], rank["WORLD_SIZE"], rank["OMP_NUM_THREADS"]) == (host, "2", "1")
        assert rank["total"] == (3 if kind is train_job else None)
        assert rank["cpus"] == CPUS and (len(CPUS) == 1 or "OMP_PLACES" not in rank)
