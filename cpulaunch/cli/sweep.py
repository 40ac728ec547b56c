"""`cpulaunch sweep`"""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Optional

import typer

from cpulaunch.cli.invocation import Invocation
from cpulaunch.errors import UserError
from cpulaunch.launch.job import prepare
from cpulaunch.schedulers.request import megabytes
from cpulaunch.settings import NODE_SETTINGS, OPTIONS

if TYPE_CHECKING:
    from cpulaunch.sweep.spec import Sweep

_ONE_PROCESS = "a run is one process, and --cores-per-run gives its size"
_REFUSED = {
    **dict.fromkeys(("ddp", "instances", "cores_per_rank", "only_rank", "role"), _ONE_PROCESS),
    **dict.fromkeys(set(NODE_SETTINGS) - {"nnodes"}, "other nodes are reached through the scheduler, or --hostfile"),
    **dict.fromkeys(("watch", "report"), "use `cpulaunch watch PID` on a run"),
    "log_dir": "each run has a log under --dir",
    "max_restarts": "the same command again repeats the runs that have failed",
}
# A profile has these for one run on the whole node.
_NOT_FROM_A_PROFILE = (*_REFUSED, "threads", "cpus", "sockets", "numa_nodes", "loader_cores", "split")


def sweep(
    ctx: typer.Context,
    param: Annotated[
        Optional[list[str]], typer.Option(metavar="NAME=A,B", help="Values for {NAME}, or 0..9. Several make a grid.")
    ] = None,
    runs: Annotated[
        Optional[str], typer.Option(metavar="FILE", help="A CSV file: a row of names, and a row for each run.")
    ] = None,
    decimal_comma: Annotated[bool, typer.Option("--decimal-comma", help="Read 0,01 in that file as 0.01.")] = False,
    cores_per_run: Annotated[
        Optional[int], typer.Option(min=1, metavar="N", help="Default: what should finish the sweep soonest.")
    ] = None,
    memory_per_run: Annotated[
        Optional[str], typer.Option(metavar="SIZE", help="Like 4gb. Default: what the runs so far have needed.")
    ] = None,
    folder: Annotated[
        Optional[str],
        typer.Option("--dir", metavar="DIR", help="For logs, record and results. Default: sweeps/SCRIPT."),
    ] = None,
    metric: Annotated[
        Optional[str], typer.Option(metavar="REGEX", help="Rank by the last match in each log; one group holds it.")
    ] = None,
    lower_is_better: Annotated[bool, typer.Option("--lower-is-better", help="Rank the lowest first.")] = False,
    keep_results: Annotated[
        bool, typer.Option("--keep-results", help="After an edit of the code, keep the results that there are.")
    ] = False,
    rerun: Annotated[bool, typer.Option("--rerun", help="Or run again what earlier code has done.")] = False,
    reuse_paths: Annotated[
        bool, typer.Option("--reuse-paths", help="Let a new run have a {run} path that exists.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the slots and the runs, and start nothing.")] = False,
    sysroot: Annotated[Optional[str], typer.Option(metavar="PATH", help="With --dry-run: a recorded machine.")] = None,
) -> int:
    """Run a script with many values, each run on cores of its own. The same command again resumes the sweep.

    Examples:
      cpulaunch sweep --param lr=1e-3,3e-4 --param seed=0..2 --fast \\
          train.py --lr {lr} --seed {seed} --out {run_dir}
      cpulaunch sweep --runs runs.csv --metric 'loss (\\S+)' --lower-is-better train.py --lr {lr}
    """
    if os.name == "nt":
        raise UserError("a sweep needs Linux or macOS; use WSL")
    from cpulaunch.process.child import end_as
    from cpulaunch.sweep import resume, start
    from cpulaunch.sweep.record import Record

    invocation: Invocation = ctx.obj
    if sysroot is not None and not dry_run:
        raise UserError("--sysroot shows a plan and starts nothing; add --dry-run")
    spec, target = _read_spec(invocation, ctx.params), invocation.required_target()
    from_flags = (*invocation.chosen(), *_NOT_FROM_A_PROFILE)
    job = prepare(invocation.settings(), target, os.environ, sysroot=sysroot, profile_below=from_flags)
    spec, nodes = start.placed(spec, job)
    record = Record(spec.folder)
    spec = resume.resumed(spec, record, target, job.environ, resume.in_job(job, _on_change(ctx.params)), not dry_run)
    if dry_run:
        start.show(spec, job, record)
        return 0
    return end_as(start.run(spec, job, nodes, record, lower_is_better))


def check(invocation: Invocation, options: Mapping[str, Any]) -> None:
    """Refuses all that it can without looking at the node. `options` are the values of `sweep`'s parameters."""
    from cpulaunch.sweep.record import Record
    from cpulaunch.sweep.resume import resumed

    spec = _read_spec(invocation, options)
    resumed(spec, Record(spec.folder), invocation.required_target(), os.environ, _on_change(options), write=False)


def _on_change(options: Mapping[str, Any]) -> Optional[str]:
    from cpulaunch.sweep.resume import KEEP, RERUN

    if options["keep_results"] and options["rerun"]:
        raise UserError("--keep-results and --rerun exclude each other; keep one")
    return KEEP if options["keep_results"] else RERUN if options["rerun"] else None


def _read_spec(invocation: Invocation, options: Mapping[str, Any]) -> "Sweep":
    from cpulaunch.sweep.parameters import combinations
    from cpulaunch.sweep.spec import Sweep
    from cpulaunch.sweep.template import Template
    from cpulaunch.trials.measurement import compile_metric

    target, settings = invocation.required_target(), invocation.settings()
    for name in _REFUSED.keys() & settings.changed():
        raise UserError(f"{OPTIONS[name].flag} does not apply to a sweep: {_REFUSED[name]}")
    if options["lower_is_better"] and options["metric"] is None:
        raise UserError("--lower-is-better describes a metric; add --metric REGEX")
    template = Template(target.args, settings.env)
    rows = combinations(options["param"] or (), options["runs"], template.braced(), options["decimal_comma"])
    template.check(rows[0])
    memory, metric = options["memory_per_run"], options["metric"]
    name = target.name if target.kind == "module" else os.path.splitext(os.path.basename(target.name.rstrip("/")))[0]
    return Sweep(
        template,
        dict(enumerate(rows, 1)),
        folder=options["folder"] or os.path.join("sweeps", name),
        launch=os.urandom(8).hex(),
        cores=options["cores_per_run"],
        memory=None if memory is None else megabytes(memory, "--memory-per-run") << 20,
        metric=None if metric is None else compile_metric(metric),
        reuses_paths=options["reuse_paths"],
    )
