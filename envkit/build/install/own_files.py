"""The files that `sync` itself writes into an environment: activation scripts, and the recorded lock."""

import hashlib
import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from envkit.build.fetch.distribution_files import PythonBuild
from envkit.build.fetch.payload import PackageFile
from envkit.build.install.layout import generated_file
from envkit.build.install.plan import wanted_pins
from envkit.environment.activation import standalone_script
from envkit.environment.inventory import read_inventory
from envkit.environment.journal import MARKER
from envkit.environment.model import Inventory
from envkit.environment.target import Target
from envkit.errors import EnvkitError
from envkit.files import list_folder, read_small
from envkit.locks import stacks
from envkit.locks.model import Lock, Pin
from envkit.locks.pip_spec import file_name_of, is_on_default_index
from envkit.locks.reading import read_lock
from envkit.locks.writing import GENERATED_MARK, render_files
from envkit.redact import without_credentials

ACTIVATION_SCRIPT = "bin/activate.sh"
_CUDA_ON, _CUDA_OFF = "etc/conda/activate.d/envkit.sh", "etc/conda/deactivate.d/envkit.sh"
RECORDED_LOCK = tuple(f"etc/envkit/{name}" for name in stacks.GENERATED)
# conda, mamba and envkit's own activation all set the variables in this folder's files.
_VARIABLES = "etc/conda/env_vars.d/envkit.json"
OWN_PATHS = (ACTIVATION_SCRIPT, _CUDA_ON, _CUDA_OFF, _VARIABLES, *RECORDED_LOCK)
_RECORDED_ENVIRONMENT = f"etc/envkit/{stacks.ENVIRONMENT}"
_VENV_PATH = re.compile(r"""^\s*(?:export )?VIRTUAL_ENV=(["']?)(/[^"'\n]*)\1$""", re.MULTILINE)
_LINES_WITH_THE_PREFIX = re.compile(r'^(export CONDA_PREFIX=|if \[ -n "\$CONDA_PREFIX" \] && ).*', re.MULTILINE)
# The hashes of the activation scripts that earlier envkit releases wrote, computed without the lines that match
# _LINES_WITH_THE_PREFIX. A script with one of these hashes was not edited by the user, so sync may replace it.
_EARLIER_SCRIPTS = ("5685598aa7cb91318bebc136a29df42886cd98b46c169c0a016003fac1bafeca",)


def all_texts(target: Target, lock: Lock, python: PythonBuild) -> dict[str, str]:
    """Return the text of each file, by its path in the prefix."""
    texts = activation_scripts(target) | _moved_venv_scripts(target)
    if lock.variables and lock.of("conda"):
        texts[_VARIABLES] = _variables_text(lock)
    return texts | _recorded_lock(lock, read_inventory(target), python)


def _variables_text(lock: Lock) -> str:
    # The recorded lock has no credentials, and must give this same text.
    return json.dumps({name: without_credentials(value) for name, value in lock.variables}, indent=1) + "\n"


def _moved_venv_scripts(target: Target) -> dict[str, str]:
    """Return the activation scripts of a venv that was moved, with its new path in place of the old one."""
    assignment = _VENV_PATH.search(read_small(target.prefix / "bin/activate")) if target.is_venv else None
    if not assignment or os.path.realpath(assignment[2]) == os.path.realpath(target.prefix):
        return {}
    old = re.compile(rf"""(["']?){re.escape(assignment[2])}\1(?![\w/.-])""")
    texts = {
        f"bin/activate{ending}": read_small(target.prefix / f"bin/activate{ending}") for ending in ("", ".csh", ".fish")
    }
    return {path: old.sub(lambda _: shlex.quote(str(target.prefix)), text) for path, text in texts.items() if text}


def activation_scripts(target: Target) -> dict[str, str]:
    if not target.is_conda:
        return {}
    scripts = {ACTIVATION_SCRIPT: standalone_script(target.prefix)}
    # conda keeps CUDA's headers under targets/, where nvcc looks and the C++ compiler does not.
    for folder in list_folder(target.prefix / "targets")[:1]:
        scripts[_CUDA_ON] = f'export CUDA_INC_PATH="$CONDA_PREFIX"/{shlex.quote(f"targets/{folder}/include")}\n'
        scripts[_CUDA_OFF] = "unset CUDA_INC_PATH\n"
    return scripts


def _recorded_lock(lock: Lock, inventory: Inventory, python: PythonBuild) -> dict[str, str]:
    installed = {package.key: package for package in inventory.conda}
    pins = []
    for pin in wanted_pins(lock, inventory.python).values():
        if (package := installed.get(pin.key)) and not pin.url:
            pin = replace(pin, url=package.url, hashes=package.hashes, channel=package.channel)
        pins.append(replace(pin, depends=package.depends) if package and pin.depends is None else pin)
    # A pin such as name==1.0 cannot carry the URL of its file. So each URL is recorded as a --find-links option.
    options = (*lock.pip_options, *(f"--find-links {url}" for pin in pins for url in _own_files_of(pin, python)))
    lock = replace(lock, pins=tuple(pins), pip_options=options)
    files = render_files(lock, None, name=inventory.prefix.name, header=stacks.RECORDED_HEADER)
    return {f"etc/envkit/{name}": text for name, text in files.items()}


def _own_files_of(pin: Pin, python: PythonBuild) -> Iterator[str]:
    for url in pin.file_urls:
        name = file_name_of(url)
        if not is_on_default_index(url) and (not name.endswith(".whl") or python.wheel_rank(name)):
            yield url


def outdated(texts: Mapping[str, str], inventory: Inventory) -> list[PackageFile]:
    """Return the files that are not yet as given. A path that a package owns is left to that package."""
    differing = {path: text for path, text in texts.items() if read_small(inventory.prefix / path) != text}
    return [
        generated_file(path, text.encode(errors="replace"))
        for path, text in differing.items()
        if not _is_packaged(path, inventory)
    ]


def obsolete(texts: Mapping[str, str], prefix: Path) -> list[str]:
    """Return the files that must go when these are written."""
    main, sources = (f"etc/envkit/{name}" for name in (stacks.REQUIREMENTS, stacks.SOURCE_REQUIREMENTS))
    paths = [sources] if main in texts and sources not in texts and is_untouched(prefix, sources) else []
    if _RECORDED_ENVIRONMENT in texts and _VARIABLES not in texts and is_untouched(prefix, _VARIABLES):
        paths.append(_VARIABLES)
    return paths + [path for path in [f"etc/envkit/{MARKER}"] if os.path.exists(prefix / path)]


def untouched(prefix: Path) -> list[str]:
    return [path for path in OWN_PATHS if is_untouched(prefix, path)]


def is_untouched(prefix: Path, path: str) -> bool:
    """Tell whether the file is there, and is as sync writes it for some prefix and lock."""
    text = "" if os.path.islink(prefix / path) else read_small(prefix / path)
    if path == ACTIVATION_SCRIPT:
        template = _LINES_WITH_THE_PREFIX.sub("", text)
        is_current = template == _LINES_WITH_THE_PREFIX.sub("", standalone_script(prefix))
        return is_current or hashlib.sha256(template.encode(errors="replace")).hexdigest() in _EARLIER_SCRIPTS
    if path in RECORDED_LOCK:
        return text.startswith(GENERATED_MARK)
    if path == _VARIABLES:
        try:
            return bool(text) and text == _variables_text(read_lock(prefix / _RECORDED_ENVIRONMENT))
        except EnvkitError:
            return False
    return re.fullmatch(r'export CUDA_INC_PATH="\$CONDA_PREFIX"/\S+\n|unset CUDA_INC_PATH\n', text) is not None


def in_the_way(target: Target, inventory: Inventory) -> list[str]:
    """Return the user's files that stand where sync writes an activation script."""
    return [
        str(target.prefix / path)
        for path in activation_scripts(target)
        if os.path.lexists(target.prefix / path)
        and not is_untouched(target.prefix, path)
        and not _is_packaged(path, inventory)
    ]


def _is_packaged(path: str, inventory: Inventory) -> bool:
    return any(path in package.files for package in inventory.conda)
