"""`envkit run`."""

import importlib
import logging
import os
import shlex
import signal
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from envkit.build.pack.copies import local_copy
from envkit.environment.activation import activated_command
from envkit.environment.target import find_target
from envkit.errors import EnvkitError
from envkit.locks.pack_file import read_pack

logger = logging.getLogger(__name__)


class CannotStartError(EnvkitError):
    def __init__(self, program: str, error: OSError) -> None:
        super().__init__(f"cannot run {program}: {error.strerror}")
        # Exit as a shell does: with 127 if the program is not found, and with 126 if it cannot be run.
        self.status = 127 if isinstance(error, FileNotFoundError) else 126


def run(
    command: Sequence[str],
    *,
    prefix: str | Path | None = None,
    name: str | None = None,
    pack: str | Path | None = None,
    watch: float | None = None,
    end_on_hang: bool = False,
    progress: Callable[[str], None] = lambda message: None,
) -> NoReturn:
    """Replace this process with the command, in the activated environment. With `watch`, stay and end as it does."""
    if not command or not command[0]:
        raise EnvkitError("name a command after --, as in: envkit run --prefix ~/envs/train -- python train.py")
    if pack and (prefix or name):
        raise EnvkitError("give --pack or an environment, not both")
    if end_on_hang and not watch:
        raise EnvkitError("--end-on-hang needs --watch MINUTES")
    target = find_target(local_copy(read_pack(Path(pack)), progress) if pack else prefix, name)
    arguments, variables = activated_command(target, list(command))
    logger.info("running %s in %s", shlex.join(command), target.prefix)
    try:
        if watch:
            # Without --watch, start-up is all of the time that `run` costs, so this loads only when it is needed.
            watching = importlib.import_module("envkit.hang.watching")
            watching.run_watched(arguments, variables, watching.Options(target.prefix, watch, end_on_hang, progress))
        # Python ignores these signals, and the command would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(arguments[0], arguments, variables)
    except OSError as error:
        raise CannotStartError(arguments[0], error) from None
