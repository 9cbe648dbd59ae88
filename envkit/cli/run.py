from typing import Annotated

import typer
from typer.core import TyperCommand

from envkit.cli import options
from envkit.cli.output import complain, progress


class Parser(TyperCommand):
    """Leaves every word after the command's name to the command, even if there is no `--` before it."""

    allow_interspersed_args = False


def run(
    command: Annotated[list[str] | None, typer.Argument(metavar="-- COMMAND [ARGUMENT]...")] = None,
    prefix: options.Prefix = None,
    name: options.Name = None,
    pack: options.Pack = None,
    watch: options.Watch = None,
    end_on_hang: options.EndOnHang = False,
) -> None:
    """Run a command in an activated environment.

    The command replaces envkit's process, so signals reach it directly and the exit status is its own. With --watch,
    envkit stays beside it, and passes both on.

    Example: srun envkit run --prefix ~/envs/train -- python train.py
    """
    from envkit.commands.run import CannotStartError, run

    try:
        run(command or (), prefix=prefix, name=name, pack=pack, watch=watch, end_on_hang=end_on_hang, progress=progress)
    except CannotStartError as error:
        complain(str(error))
        raise typer.Exit(error.status) from None
