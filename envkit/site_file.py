"""The site file, in which a cluster's support desk states once what is true of that machine."""

import difflib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import tomli

from envkit.errors import InputError
from envkit.files import read_text

SITE_VARIABLE = "ENVKIT_SITE"
SYSTEM_FILE = "/etc/envkit/site.toml"
FabricKind = Literal["infiniband", "roce", "slingshot", "efa", "ethernet"]

# Each value is written into one line of a script, so none may hold a control character.
_ONE_LINE = r"\A[^\x00-\x1f]*\Z"
_ONE_WORD = r"\A[^\x00-\x20-][^\x00-\x20]*\Z"
_VARIABLE_NAME = r"\A[A-Za-z_][A-Za-z0-9_]*\Z"
_SIZE = r"\A[1-9][0-9]*[MGTmgt]\Z"
_Text = Annotated[str, msgspec.Meta(pattern=_ONE_LINE)]
_Word = Annotated[str, msgspec.Meta(pattern=_ONE_WORD)]
_VariableName = Annotated[str, msgspec.Meta(pattern=_VARIABLE_NAME)]
_SCRATCH = r"\A(?=[/$])(?:[^\x00-\x1f$]|\$[A-Za-z_]|\$\{\w+\})+\Z"
_MEANING_OF_PATTERN = {
    _SCRATCH: "an absolute path, in which a variable is written as $NAME or ${NAME}",
    _ONE_LINE: "one line of text",
    _ONE_WORD: "one word that does not start with a dash",
    _VARIABLE_NAME: "the name of a variable",
    _SIZE: 'a size with its unit, such as "64G"',
}


class Jobs(msgspec.Struct, frozen=True, kw_only=True):
    # Options for every job, as the scheduler spells them. The user's own options replace them.
    options: tuple[_Text, ...] = ()
    cpus_per_gpu: Annotated[int, msgspec.Meta(ge=1, le=1024)] = 4
    memory_per_gpu: Annotated[str, msgspec.Meta(pattern=_SIZE)] = "32G"


class Container(msgspec.Struct, frozen=True, kw_only=True):
    command: _Word | None = None
    binds: tuple[_Text, ...] = ()


class Mpi(msgspec.Struct, frozen=True, kw_only=True):
    # These are loaded only for an environment that has mpi4py and no MPI of its own.
    modules: tuple[_Word, ...] = ()
    # The value of `srun --mpi` that starts the site's MPI.
    srun: _Word | None = None


class Fabric(msgspec.Struct, frozen=True, kw_only=True):
    kind: FabricKind | None = None
    # The bus bandwidth between two whole nodes, in GB/s.
    bandwidth: Annotated[float, msgspec.Meta(ge=0)] = 0


class Site(msgspec.Struct, frozen=True, kw_only=True):
    """What the site's files say. Without any, every field has its default."""

    help: _Text | None = None
    module_paths: tuple[_Text, ...] = ()
    modules: tuple[_Word, ...] = ()
    # Folders to put first on LD_LIBRARY_PATH.
    library_paths: tuple[_Text, ...] = ()
    # A folder on each node's own disk. It may use variables, as in /local/$SLURM_JOB_ID.
    scratch: Annotated[str, msgspec.Meta(pattern=_SCRATCH)] | None = None
    variables: dict[_VariableName, _Text | int] = {}
    jobs: Jobs = Jobs()
    container: Container = Container()
    mpi: Mpi = Mpi()
    fabric: Fabric = Fabric()


_TABLES: dict[str, type[msgspec.Struct]] = {"jobs": Jobs, "container": Container, "mpi": Mpi, "fabric": Fabric}


def site_files() -> list[Path]:
    """Return the files that apply. A later one overrides an earlier one."""
    if (named := os.environ.get(SITE_VARIABLE)) is not None:
        # The host's variables reach an Apptainer container, but the file that this one names may not.
        return [Path(named)] if named and (os.path.exists(named) or not _is_in_container()) else []
    config_folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return [Path(path) for path in (SYSTEM_FILE, f"{config_folder}/envkit/site.toml") if os.path.exists(path)]


def read_site() -> Site:
    """Return the settings of this machine and this user."""
    merged: dict[str, Any] = {}
    for path in site_files():
        for key, value in _read_checked(path).items():
            merged[key] = {**merged.get(key, {}), **value} if isinstance(value, dict) else value
    site = msgspec.convert(merged, Site)
    if _is_in_container():
        # The host's modules and libraries are not a part of the image.
        return msgspec.structs.replace(site, modules=(), library_paths=(), mpi=Mpi())
    return site


def _is_in_container() -> bool:
    return "APPTAINER_CONTAINER" in os.environ or "SINGULARITY_CONTAINER" in os.environ


def _read_checked(path: Path) -> dict[str, Any]:
    def refusal(cause: str, line: int | None = None) -> InputError:
        return InputError(path, f"{cause}. To work without a site file, run: export {SITE_VARIABLE}=", line)

    try:
        text = read_text(path)
        document = tomli.loads(text)
    except InputError as error:
        raise refusal(error.cause) from None
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise refusal(f"is not valid TOML: {error}") from None
    for key, cause in _unknown_keys(document):
        raise refusal(cause, _line_of(key, text))
    if isinstance(fabric := document.get("fabric"), dict) and isinstance(fabric.get("kind"), str):
        fabric["kind"] = fabric["kind"].lower()
    try:
        msgspec.convert(document, Site)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).rpartition(" - at ")
        key = place.rpartition("$.")[2].strip("`").partition("[")[0]
        line = _line_of(key.rpartition(".")[2], text)
        raise refusal(f"{key} has a wrong value: {_in_words(problem, key)}", line) from None
    return document


def _unknown_keys(document: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each key that envkit does not know, with a sentence about it."""
    tables: dict[str, type[msgspec.Struct]] = {"": Site, **{f"{name}.": shape for name, shape in _TABLES.items()}}
    known = [f"{table}{key}" for table, shape in tables.items() for key in shape.__struct_fields__]
    variables = document.get("variables")
    for key in variables if isinstance(variables, dict) else ():
        if key in Site.__struct_fields__:
            yield key, f"{key} stands under [variables], and must stand above the first [table]"
    for table, shape in tables.items():
        values = document.get(table.rstrip(".")) if table else document
        for key in values if isinstance(values, dict) else ():
            if key in shape.__struct_fields__:
                continue
            # A key is often right, but stands under the wrong heading.
            elsewhere = [name for name in known if name.rpartition(".")[2] == key.lower()]
            close = elsewhere or difflib.get_close_matches(f"{table}{key}".lower(), known, 1)
            hint = f"Did you mean {close[0]}" if close else f"The keys there are {', '.join(shape.__struct_fields__)}"
            if close and table and "." not in close[0]:
                hint += ", which must stand above the first [table]"
            yield key, f"envkit does not know the key {table}{key}. {hint}"


def _in_words(problem: str, key: str) -> str:
    """Return msgspec's complaint, with a plain description in place of a regular expression."""
    for pattern, meaning in _MEANING_OF_PATTERN.items():
        if repr(pattern) in problem:
            return f"expected {meaning}"
    if key == "fabric.kind":
        return "expected infiniband, roce, slingshot, efa or ethernet"
    return problem[:1].lower() + problem[1:]


def _line_of(key: str, text: str) -> int | None:
    found = re.search(rf"""^[ \t]*\[?(\w+\.)?["']?{re.escape(key)}["']?[ \t]*[=\].]""", text, re.MULTILINE)
    return text.count("\n", 0, found.start()) + 1 if found else None
