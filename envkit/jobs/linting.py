"""`lint`: checking each file by its kind."""

import os
from collections.abc import Sequence
from pathlib import Path

from envkit.errors import InputError
from envkit.jobs.configs.accelerate import DEEPSPEED_FILE_KEY, read_accelerate_config
from envkit.jobs.configs.deepspeed import read_deepspeed_config, read_python_configs
from envkit.jobs.configs.hostfile import read_hosts
from envkit.jobs.configs.model import Config
from envkit.jobs.environments import Environments
from envkit.jobs.folders import files_to_lint
from envkit.jobs.installed import Installed
from envkit.jobs.kinds import FileKind, kind_of
from envkit.jobs.programs.reading import ProgramReader
from envkit.jobs.project import FileIndex, Project, project_root
from envkit.jobs.results import Results
from envkit.jobs.rules.accelerate_config import check_accelerate, check_accelerate_without_script
from envkit.jobs.rules.deepspeed_config import check_deepspeed
from envkit.jobs.rules.deepspeed_syntax import check_strict_json
from envkit.jobs.rules.hostfile import check_hostfile
from envkit.jobs.script_linting import Run, check_script
from envkit.jobs.sources import LintedFile, read_source
from envkit.rules import Report


def lint_files(paths: Sequence[Path], installed: Installed) -> Report:
    """Check the files, those under the folders, and the scripts, programs and configs that they name."""
    folders = list(filter(os.path.isdir, paths))
    named = [(source, kind_of(source)) for source in (read_source(path) for path in paths if path not in folders)]
    for source, _ in named:
        if not source.text.strip():
            raise InputError(source.name, "is empty")
        if all(kind is FileKind.OTHER for _, kind in named):
            raise InputError(source.name, "is not a job script, a DeepSpeed or Accelerate config, or a hostfile")
    has_several_scripts = bool(folders) or sum(kind is FileKind.SCRIPT for _, kind in named) > 1
    linter = _Linter(installed, has_several_scripts=has_several_scripts)
    # Scripts come first, so that a config which a script names is checked together with that script.
    for source, kind in sorted(named, key=lambda pair: pair[1] is not FileKind.SCRIPT):
        linter.check_file(source, kind)
    for folder in folders:
        linter.check_folder(folder)
    return linter.results.report()


class _Linter:
    def __init__(self, installed: Installed, *, has_several_scripts: bool) -> None:
        self.results, self._installed = Results(), installed
        self._indexes: dict[Path, FileIndex] = {}
        self._run = Run(
            results=self.results,
            environments=Environments(installed),
            programs=ProgramReader(),
            has_several_scripts=has_several_scripts,
        )

    def check_folder(self, folder: Path) -> None:
        for path in files_to_lint(folder):
            try:
                source = read_source(path)
                self.check_file(source, kind_of(source), folder)
            except InputError as error:
                # The user did not choose this file, so it does not keep the others from being checked.
                self.results.skip(FileKind.OTHER.value, str(error))

    def check_file(self, source: LintedFile, kind: FileKind, folder: Path | None = None) -> None:
        """Check a file, unless a script has already led to it. `folder` is the one in which it was found."""
        results = self.results
        if results.has_read(source.path):
            return
        deepspeed_configs = read_python_configs(source) if kind is FileKind.PYTHON else []
        if kind is FileKind.OTHER or (kind is FileKind.PYTHON and not deepspeed_configs):
            results.skip(FileKind.OTHER.value, f"{source.name} contains no job script and no literal config")
            return
        results.register(source, kind)
        if kind is FileKind.SCRIPT:
            root = project_root(source.path, folder or Path.cwd())
            check_script(self._run, source, Project(source.path, self._indexes.setdefault(root, FileIndex(root))))
        elif kind is FileKind.ACCELERATE:
            self._check_accelerate_file(read_accelerate_config(source))
        elif kind is FileKind.HOSTFILE:
            results.add(check_hostfile(source, read_hosts(source.text, strict=True)))
        elif kind is FileKind.DEEPSPEED:
            deepspeed_configs = [read_deepspeed_config(source)]
        for config in deepspeed_configs:
            results.add(check_deepspeed(config, self._installed))

    def _check_accelerate_file(self, config: Config) -> None:
        results = self.results
        results.add([*check_accelerate(config, self._installed), *check_accelerate_without_script(config)])
        if not (named := config.get(*DEEPSPEED_FILE_KEY)):
            return
        candidates = (config.source.path.parent / str(named), Path(str(named)))
        if path := next(filter(os.path.isfile, candidates), None):
            deepspeed = read_deepspeed_config(results.register(read_source(path), FileKind.DEEPSPEED))
            results.add([*check_strict_json(deepspeed), *check_deepspeed(deepspeed, self._installed)])
