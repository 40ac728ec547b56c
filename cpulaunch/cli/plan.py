"""`cpulaunch plan`."""

from __future__ import annotations

import json
import shlex
from typing import Optional

import typer

from cpulaunch import cpulist
from cpulaunch.cli.run import needs_cluster
from cpulaunch.console import say
from cpulaunch.errors import UserError
from cpulaunch.launch.hooks import losses
from cpulaunch.launch.job import Job
from cpulaunch.model import Plan, RankPlan

_MOST_ROWS = 64


def plan(
    ctx: typer.Context,
    as_json: bool = typer.Option(False, "--json", help="Print the plan as JSON."),
    shell: bool = typer.Option(False, "--shell", help="Print a command that works without cpulaunch."),
    sysroot: Optional[str] = typer.Option(None, metavar="PATH", help="Plan for a recorded machine."),
) -> None:
    """Show what a launch would do, with a reason for each choice. Needs no script."""
    if as_json and shell:
        raise UserError("--json and --shell are two forms of one plan; give only one of them")
    job: Job = ctx.obj.job(ctx.obj.target, sysroot)
    if shell:
        print(shell_command(job))
        if not job.settings.quiet:
            lost = losses(job.plan.ranks[0].hooks)
            say(f"this command has no hook, so it runs without {lost}; `cpulaunch env` keeps the hook")
        return
    whole = job.plan
    if needs_cluster(job):
        from cpulaunch.cluster.job_plan import describe

        whole = describe(job)
    if as_json:
        print(json.dumps(whole.to_json()))
    else:
        _show(whole, job.profile)


def shell_command(job: Job) -> str:
    def line(rank: RankPlan) -> str:
        narrowed = rank.argv == rank.command and set(rank.share.cpus) != job.situation.grant.cpus
        taskset = ["taskset", "-c", cpulist.render(rank.share.cpus)] if narrowed else []
        unset = [word for name in rank.unset for word in ("-u", name)]
        return shlex.join(
            ["env", *unset, *(f"{name}={value}" for name, value in rank.env.items()), *taskset, *rank.argv]
        )

    lines = [line(rank) for rank in job.plan.ranks]
    return lines[0] if len(lines) == 1 else " &\n".join([*lines, "wait"])


def _show(whole: Plan, profile: str | None) -> None:
    from rich.console import Console
    from rich.table import Table

    console = Console(highlight=False, markup=False, emoji=False)
    hosts = any(rank.host for rank in whole.ranks)
    ranks = Table(box=None, pad_edge=False)
    for title in ["rank", *(["host"] if hosts else []), "CPUs", "threads", "compute", "loader", "memory"]:
        ranks.add_column(title, overflow="fold")
    for rank in whole.ranks[:_MOST_ROWS]:
        share = rank.share
        ranks.add_row(
            str(rank.rank),
            *([rank.host or ""] if hosts else []),
            cpulist.readable(share.cpus),
            str(share.threads),
            cpulist.readable(share.compute_cpus) if share.pinned else "not pinned",
            cpulist.readable(share.loader_cpus),
            f"{rank.memory.policy} {cpulist.readable(rank.memory.nodes)}",
        )
        for index, shard in enumerate(rank.shards):
            where = cpulist.readable(shard.cpus) if shard.cpus else "not pinned"
            memory = (
                f"local {cpulist.readable(shard.nodes)}" if shard.nodes and rank.memory.policy != "interleave" else ""
            )
            ranks.add_row(f"  shard {index}", *[""] * (1 + hosts), str(shard.threads), where, "", memory)
    console.print(ranks)
    if len(whole.ranks) > _MOST_ROWS:
        console.print(f"and {len(whole.ranks) - _MOST_ROWS} more ranks; --json has them all")
    reasons = Table.grid(padding=(0, 2))
    reasons.add_column(style="bold")
    reasons.add_column(overflow="fold")
    for topic, text in [*whole.reasons.items(), *([("profile", profile)] if profile else [])]:
        reasons.add_row(topic, text)
    for note in whole.notes:
        reasons.add_row("note", note.text, style="yellow" if note.warning else None)
    first = whole.ranks[0]
    console.print("", reasons, f"\nRank {first.rank} runs {shlex.join(first.argv)} with", sep="\n")
    for line in [
        *(f"{name}={value}" for name, value in first.env.items()),
        *(f"{name} unset" for name in first.unset),
    ]:
        console.print("  " + line, soft_wrap=True)
