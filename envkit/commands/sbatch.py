"""`envkit sbatch`."""

import filecmp
import itertools
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from envkit.commands.console import Console
from envkit.environment.target import choose_target
from envkit.errors import EnvkitError, InputError
from envkit.files import read_head, refuse_device, write_atomically
from envkit.jobs.launchers.names import Launcher
from envkit.jobs.writing import Job, lacking, write_script
from envkit.locks.pack_file import read_pack
from envkit.schedulers.slurm.scripts import SlurmPlanner
from envkit.site_file import read_site

# What sbatch replaces in the name of a log, such as %j for the job's id.
_LOG_PATTERN = re.compile(r"%\d*[AaJjNnstux]")


def sbatch(
    console: Console,
    command: Sequence[str],
    sbatch_options: Sequence[str],
    *,
    launcher: str,
    timeout_minutes: int,
    prefix: Path | None = None,
    name: str | None = None,
    image: Path | None = None,
    pack: Path | None = None,
    modules: Sequence[str] = (),
    deepspeed_config: Path | None = None,
    watch: float | None = None,
    end_on_hang: bool = False,
    output: Path | None = None,
) -> str:
    """Return a job script for the command. If `output` is given, also write it there, keeping an earlier file."""
    if image and (prefix or name):
        raise EnvkitError("give --image or an environment, not both")
    if pack and (image or prefix or name):
        raise EnvkitError("give --pack, --image or an environment, and only one of them")
    if end_on_hang and not watch:
        raise EnvkitError("--end-on-hang needs --watch MINUTES")
    if output and _LOG_PATTERN.search(str(output)):
        raise EnvkitError(f"-o names the job script to write. For the job's log, give --output={output}")
    if bad := [module for module in modules if not re.fullmatch(r"[^\x00-\x20-][^\x00-\x20]*", module)]:
        raise EnvkitError(f"--module takes one name, such as cuda/12.8, not {bad[0]!r}. Repeat it for several")
    job = Job(
        command=command,
        launcher=Launcher(launcher),
        scheduler=SlurmPlanner(),
        options=sbatch_options,
        site=read_site(),
        target=None if image or pack else choose_target(prefix, name),
        image=image,
        pack=read_pack(pack) if pack else None,
        modules=modules,
        timeout_minutes=timeout_minutes,
        deepspeed_config=deepspeed_config,
        watch_minutes=watch,
        end_on_hang=end_on_hang,
    )
    script = write_script(job)
    if warning := lacking(job):
        console.progress(f"warning: {warning}")
    if output:
        refuse_device(output)
        if output.is_symlink():
            output = Path(os.path.realpath(output))
        if output.is_file() and output.stat().st_size and read_head(output, 2**20) != os.fsencode(script):
            console.progress(f"the earlier {output} is now {_keep_copy(output)}")
        write_atomically(output, script)
    return script


def _keep_copy(path: Path) -> Path:
    """Return the name of a copy of the file: FILE.bak, FILE.bak.2 and so on. No earlier copy is replaced."""
    names = (f"{path.name}.bak" if number == 1 else f"{path.name}.bak.{number}" for number in itertools.count(1))
    try:
        copy = next(
            candidate
            for candidate in map(path.with_name, names)
            if not os.path.lexists(candidate) or _is_separate_copy(candidate, path)
        )
        if not copy.exists():
            shutil.copy2(path, copy)
    except OSError as error:
        raise InputError(path, f"was left as it is, because no copy of it can be kept: {error.strerror}") from None
    return copy


def _is_separate_copy(candidate: Path, path: Path) -> bool:
    return not candidate.is_symlink() and filecmp.cmp(candidate, path, shallow=False)
