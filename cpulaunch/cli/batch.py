"""`cpulaunch batch`"""

import os
import sys
from dataclasses import replace
from typing import Annotated, Optional

import typer

from cpulaunch.cli.app import read_options
from cpulaunch.cli.invocation import Invocation
from cpulaunch.schedulers.registry import SCHEDULERS, installed, named


def batch(
    ctx: typer.Context,
    scheduler: Annotated[
        Optional[str],
        typer.Option(metavar="NAME", help=f"{', '.join(SCHEDULERS)}. Default: the one here."),
    ] = None,
    nodes: Annotated[int, typer.Option(min=1, max=100_000, metavar="N", help="Nodes to ask for.")] = 1,
    array: Annotated[
        Optional[int], typer.Option(min=2, max=100_000, metavar="N", help="A job array of N tasks that share a sweep.")
    ] = None,
    cpus_per_node: Annotated[
        Optional[int],
        typer.Option(
            "--cpus-per-node",
            "--ppn",
            min=1,
            max=100_000,
            metavar="N",
            help="CPUs or slots on each. Default: all.",
        ),
    ] = None,
    walltime: Annotated[
        Optional[str], typer.Option("--walltime", "--time", metavar="TIME", help="Like 24:00:00 or 36h.")
    ] = None,
    mem: Annotated[Optional[str], typer.Option("--mem", "--memory", metavar="SIZE", help="Like 196gb.")] = None,
    queue: Annotated[
        Optional[str], typer.Option("--queue", "--partition", metavar="NAME", help="Queue or partition.")
    ] = None,
    account: Annotated[Optional[str], typer.Option(metavar="NAME", help="Account, project or bank.")] = None,
    name: Annotated[
        Optional[str], typer.Option("--name", "--job-name", metavar="NAME", help="Default: the script's.")
    ] = None,
    pe: Annotated[Optional[str], typer.Option(metavar="NAME", help="Grid Engine's parallel environment.")] = None,
    setup: Annotated[
        Optional[list[str]],
        typer.Option(metavar="LINE", help="Shell to run first, like 'module load python'."),
    ] = None,
    directive: Annotated[
        Optional[list[str]],
        typer.Option(metavar="TEXT", help="One more directive, like --directive=--qos=long."),
    ] = None,
    apptainer: Annotated[
        Optional[str], typer.Option(metavar="IMAGE", help="Run the script in this image, with its python3 or --python.")
    ] = None,
    log: Annotated[Optional[str], typer.Option(metavar="FILE", help="Append the output of every run here.")] = None,
    output: Annotated[
        Optional[str], typer.Option("--output", "-o", metavar="FILE", help="Write the job script here.")
    ] = None,
    submit: Annotated[bool, typer.Option("--submit", help="Submit the job, and print its id.")] = False,
) -> None:
    """Write a job script for a scheduler, or submit it. With --requeue N it outlives its walltime.

    Examples:
      cpulaunch batch --nodes 4 --walltime 24h --requeue 6 --submit --ddp train.py
      cpulaunch batch --array 10 --submit sweep --runs runs.csv train.py --lr {lr}
    """
    from cpulaunch.batch.script import compose, default_name, submit_job, write
    from cpulaunch.schedulers.request import Request, default_margin, megabytes
    from cpulaunch.settings import OPTIONS

    invocation, sweep_words = _with_sweep(ctx.obj)
    target, chosen = invocation.required_target(), invocation.chosen()
    seconds = chosen.pop("walltime", None) if walltime is None else OPTIONS["walltime"].read(walltime)
    if mem is not None and mem.strip().isalpha():  # the launch flag of the same name
        chosen["memory"], mem = OPTIONS["memory"].read(mem), None
    kind = installed(os.environ) if scheduler is None else named(scheduler)
    request = Request(
        name=default_name(target) if name is None else name,
        nodes=nodes,
        array=array,
        cpus_per_node=cpus_per_node,
        walltime=seconds,
        megabytes=None if mem is None else megabytes(mem),
        queue=queue,
        account=account,
        parallel_environment=pe,
        directives=tuple(directive or ()),
        requeue=chosen.get("requeue") is not None,
        margin=chosen.get("margin") or default_margin(seconds),
    )
    script = compose(
        kind,
        request,
        chosen,
        target,
        setup=setup or (),
        log=log,
        no_python=invocation.no_python,
        image=apptainer,
        sweep=sweep_words,
    )
    if output is not None:
        write(script, output)
    if submit:
        print(submit_job(kind, script))
    elif output is None:
        sys.stdout.buffer.write(script)


def _with_sweep(invocation: Invocation) -> tuple[Invocation, Optional[list[str]]]:
    """Where the job is `sweep ...`: its launch, and its own options. They are checked now, not after the queue."""
    words = invocation.words[invocation.words[:2] == ("cpulaunch", "sweep") :]
    if words[:1] != ("sweep",) or os.path.isfile("sweep"):
        return invocation, None
    from cpulaunch.cli.sweep import check

    inner, own, options = read_options("sweep", words[1:])
    env = (*invocation.given.get("env", ()), *inner.given.get("env", ()))
    inner = replace(inner, given={**invocation.given, **inner.given, **({"env": env} if env else {})})
    check(inner, options)
    return inner, own
