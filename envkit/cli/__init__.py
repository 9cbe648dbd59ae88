"""The command line. Commands import what they need when they run, so each pays only for itself."""

import gc
import os
import signal
import sys
from typing import Annotated

import typer

from envkit import __version__
from envkit.cli import cluster, diff, doctor, explain, freeze, lint, lock, rules, sbatch, smoke, snapshot, sync, verify
from envkit.cli.output import complain
from envkit.errors import EnvkitError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    doctor.doctor,
    diff.diff,
    smoke.smoke,
    verify.verify,
    cluster.cluster,
    explain.explain,
    lint.lint,
    sync.sync,
    lock.lock,
    freeze.freeze,
    snapshot.snapshot,
    rules.rules,
):
    app.command()(command)
app.command(cls=sbatch.SbatchCommand)(sbatch.sbatch)
app.command(hidden=True)(cluster.node)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"envkit {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Build, compare and test CUDA/NCCL/DeepSpeed/MPI environments.

    Exit status: 0, no error was found; 1, one was; 2, envkit could not do the job.
    """


def _restore_variables() -> None:
    """The launcher hides these from envkit's own Python. The target is still judged with them."""
    for name in ("PYTHONHOME", "PYTHONPATH"):
        if (value := os.environ.pop(f"ENVKIT_HIDDEN_{name}", None)) is not None:
            os.environ[name] = value


def main() -> None:
    _restore_variables()
    # Records become a great many small objects with no cycles, and searching those for cycles is slow.
    gc.set_threshold(500_000)
    # Leaving by an exception ends the child processes and removes scratch folders.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        app(lock.with_upgrade_value(sys.argv[1:]), prog_name="envkit")
    except EnvkitError as error:
        complain(str(error))
        sys.exit(2)
    except OSError as error:
        complain(f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else str(error))
        sys.exit(2)
    finally:
        gc.freeze()
