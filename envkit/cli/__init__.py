"""The command line. Each command imports its code only when it runs, so that the others do not slow its start."""

import contextlib
import ctypes
import gc
import importlib
import os
import resource
import signal
import sys
import threading
from collections.abc import Iterable
from typing import Annotated

import typer

from envkit import __version__, python_settings
from envkit.cli.lock import with_upgrade_value
from envkit.cli.output import complain
from envkit.cli.verbosity import take_verbosity
from envkit.errors import EnvkitError
from envkit.site_file import read_site

# Each command is a function in the module of the same name. The hidden `node` is in the module `cluster`.
COMMANDS = (
    "doctor diff smoke verify cluster hang explain lint sbatch run init add remove lock sync pack cache freeze "
    "snapshot report rules node"
).split()
_SKIPPING_SHUTDOWN = {"sync", "lock", "init", "add", "remove", "diff", "doctor"}
# Parameter numbers for mallopt, from glibc's malloc.h.
_M_ARENA_MAX = -8
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def build_app(commands: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_options)
    for name in commands:
        module = importlib.import_module(f"envkit.cli.{'cluster' if name == 'node' else name}")
        app.command(cls=getattr(module, "Parser", None), hidden=name == "node")(getattr(module, name))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"envkit {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    # `take_verbosity` acts on this option. It is declared here so that the help lists it.
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Log what is read and run. Give -vv for a bug report.")
    ] = False,
) -> None:
    """Build, compare and test CUDA/NCCL/DeepSpeed/MPI environments.

    Exit status: 0, no error was found; 1, one was; 2, envkit could not do the job.
    """
    # Refuse a faulty site file before the command has done any work.
    read_site()


def main() -> None:
    python_settings.restore()
    arguments = take_verbosity(sys.argv[1:])
    try:
        _run(arguments)
    except SystemExit as leaving:
        if _SKIPPING_SHUTDOWN.intersection(arguments[:1]) and isinstance(leaving.code, int):
            # Skip Python's shutdown. rattler's threads can crash it just after a download, and it slows a quick diff.
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            os._exit(leaving.code)
        raise


def _keep_little_free_memory() -> None:
    """By default, glibc keeps up to 64 MB for each thread that has unpacked a package. A build may need that memory."""
    _tune_malloc(_M_TRIM_THRESHOLD, 4 * 2**20)
    _tune_malloc(_M_MMAP_THRESHOLD, 4 * 2**20)


def _fit_address_space() -> None:
    """Make threads small under `ulimit -v`, as on many login nodes. By default each reserves 8 MB and a 64 MB arena."""
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        threading.stack_size(2**20)
        _tune_malloc(_M_ARENA_MAX, 1)


def _tune_malloc(parameter: int, value: int) -> None:
    # musl has no mallopt.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(parameter, value)


def _run(arguments: list[str]) -> None:
    # Reading package records creates very many small objects without reference cycles. The garbage collector would
    # spend much time on them and free nothing.
    gc.set_threshold(500_000)
    _fit_address_space()
    if arguments[:1] == ["sync"]:
        _keep_little_free_memory()
    else:
        # Switch threads more often, so that a check that has waited for a child process or the disk gets the GIL soon.
        sys.setswitchinterval(0.0005)
    # Turning these signals into exceptions lets the cleanup run: children are ended, and scratch folders removed.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    if arguments[:1] == ["lock"]:
        arguments = with_upgrade_value(arguments)
    try:
        build_app([name for name in arguments[:1] if name in COMMANDS] or COMMANDS)(arguments, prog_name="envkit")
    except EnvkitError as error:
        complain(str(error))
        sys.exit(2)
    except OSError as error:
        complain(f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else str(error))
        sys.exit(2)
    except (MemoryError, RuntimeError) as error:
        # Python has no class of its own for a thread that the system refuses.
        if isinstance(error, RuntimeError) and "thread" not in str(error):
            raise
        complain("ran out of memory or threads. Raise ulimit -v and ulimit -u, or lower a huge ulimit -s")
        sys.exit(2)
    finally:
        # Freezing all objects saves the time of the garbage collection that Python runs at exit.
        gc.freeze()
