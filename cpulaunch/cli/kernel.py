"""`cpulaunch kernel`"""

from typing import Annotated, Optional

import typer

from cpulaunch.cli.invocation import Invocation
from cpulaunch.console import say
from cpulaunch.errors import UserError, shown


def kernel(
    ctx: typer.Context,
    name: Annotated[
        Optional[str], typer.Option("--name", metavar="NAME", help="Default: from the flags, like cpulaunch-fast.")
    ] = None,
    display_name: Annotated[Optional[str], typer.Option(metavar="TEXT", help="What Jupyter's menus show.")] = None,
    prefix: Annotated[
        Optional[str], typer.Option(metavar="DIR", help="Install in this environment. Default: for this user.")
    ] = None,
) -> None:
    """Install a Jupyter kernel that starts with these launch flags.

    Example:
      cpulaunch kernel --fast
    """
    from cpulaunch.launch.kernelspec import install

    invocation: Invocation = ctx.obj
    if invocation.words:
        raise UserError(f"a kernel runs no script; leave out {shown(invocation.words[0])}, or the word `kernel`")
    folder, title = install(invocation.chosen(), name, display_name, prefix)
    if not invocation.settings().quiet:
        say(f"installed {folder}; choose the kernel {title!r} in Jupyter")
