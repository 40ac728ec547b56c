"""`cpulaunch batch`"""

import math
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Optional

import typer

from cpulaunch.cli.app import read_options
from cpulaunch.cli.invocation import Invocation
from cpulaunch.console import say
from cpulaunch.errors import UserError
from cpulaunch.formatting import counted
from cpulaunch.schedulers.registry import SCHEDULERS, installed, named

if TYPE_CHECKING:
    from cpulaunch.schedulers.request import Request

_JOB_COMMANDS = ("sweep", "tune", "compare", "doctor")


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
            "--cpus-per-task",
            "--ppn",
            min=1,
            max=100_000,
            metavar="N",
            help="CPUs or slots on each. Default: whole nodes.",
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
      cpulaunch batch --walltime 30m --submit tune train.py
      cpulaunch batch --array 10 --submit sweep --runs runs.csv train.py --lr {lr}
    """
    from cpulaunch.batch.script import compose, default_name, submit_job, write
    from cpulaunch.schedulers.request import Request, default_margin, megabytes
    from cpulaunch.settings import OPTIONS

    invocation, command, options = _with_command(ctx.obj)
    target, chosen = invocation.target if command[0] == "doctor" else invocation.required_target(), invocation.chosen()
    seconds = chosen.pop("walltime", None) if walltime is None else OPTIONS["walltime"].read(walltime)
    if mem is not None and mem.strip().isalpha():  # the launch flag of the same name
        chosen["memory"], mem = OPTIONS["memory"].read(mem), None
    kind = installed(os.environ) if scheduler is None else named(scheduler)
    request = Request(
        name=(default_name(target) if target else command[0]) if name is None else name,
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
    if command[0] != "run":
        _check(command[0], invocation, options, request)
    script = compose(
        kind,
        request,
        chosen,
        target,
        setup=setup or (),
        log=log,
        no_python=invocation.no_python,
        image=apptainer,
        command=command,
    )
    if output is not None:
        write(script, output)
    if submit:
        print(submit_job(kind, script))
    elif output is None:
        sys.stdout.buffer.write(script)
    if cpus_per_node is None and kind.reserves_whole_nodes and not chosen.get("quiet"):
        each = f" for each of its {array} tasks" * bool(array)
        say(f"this job reserves {counted(nodes, 'whole node')}{each}; --cpus-per-task N asks for less")


def _with_command(invocation: Invocation) -> tuple[Invocation, list[str], dict[str, Any]]:
    """The job's launch, its command with that one's own options, and their values."""
    words = invocation.words[invocation.words[:1] == ("cpulaunch",) :]
    if not words or words[0] not in _JOB_COMMANDS or os.path.isfile(words[0]):
        return invocation, ["run"], {}
    inner, own, options = read_options(words[0], words[1:])
    env = (*invocation.given.get("env", ()), *inner.given.get("env", ()))
    inner = replace(inner, given={**invocation.given, **inner.given, **({"env": env} if env else {})})
    return inner, [words[0], *own], options


def _check(command: str, invocation: Invocation, options: Mapping[str, Any], request: "Request") -> None:
    """Now, not after the queue."""
    from cpulaunch.cli.sweep import check
    from cpulaunch.cli.trial_options import read_time

    if command == "sweep":
        check(invocation, options)
    elif request.array or request.nodes > 1 or request.requeue:
        raise UserError(f"{command} is one job on one node; leave out --nodes, --array and --requeue")
    elif command == "tune" and read_time(options["budget"], "--budget") >= (request.walltime or math.inf):
        raise UserError(f"tune's --budget of {options['budget']} does not fit in the --walltime; ask for more time")
