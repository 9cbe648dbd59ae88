"""pip's requirements files, and the output of `pip freeze`."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from envkit.errors import InputError
from envkit.files import read_text
from envkit.locks.lock_file import LockFile, Syntax
from envkit.locks.lock_format import LockFormat
from envkit.locks.model import Coverage, Lock, Pin, UnreadableLine, cannot_vouch, coverage_of
from envkit.locks.pip_spec import local_path, pin_from_requirement
from envkit.wording import counted, first_few

# envkit writes these comments into the requirements files that it generates, and looks for them when it reads one.
COMPLETE_MARK = "# These are all of the environment's PyPI packages."
BUILT_LAST_MARK = "# These are installed last, against the packages that are already there:"
MAX_INCLUDED_FILES = 100
_OPTION = re.compile(r"(--[\w-]+|-\w)(?:\s*=\s*|\s*)(.*)", re.DOTALL)
_LONG_NAMES = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-e": "--editable",
    "-i": "--index-url",
    "-f": "--find-links",
}
_GLOBAL_OPTIONS = {
    *("--index-url", "--extra-index-url", "--find-links", "--no-index", "--trusted-host", "--pre"),
    *("--no-binary", "--only-binary", "--prefer-binary", "--use-feature", "--require-hashes"),
}
# For a package that conda installed, `pip freeze` prints the folder where conda built it, and not the version.
_BUILD_FOLDER = re.compile(r"file://.*(/work(/|$)|/(croot|conda-bld|feedstock_root|rattler-build\w*|ci\w*)/)")
_EDITABLE_COMMENT = re.compile(r"#+ Editable .*\(([\w.-]+)==([^()]+)\)")


class Requirements(LockFormat):
    name = "requirements"

    def recognises(self, source: LockFile) -> bool:
        # This is the fallback for plain lines. Each line that is not a requirement is reported as unreadable.
        return source.syntax is Syntax.LINES

    def read(self, source: LockFile) -> Lock:
        built_last = BUILT_LAST_MARK in source.text
        # In the file of packages that are built last, envkit writes the hashes as comments, to hide them from pip.
        text = source.text.replace("  # --hash=", " --hash=") if built_last else source.text
        lock = read_lines(enumerate(text.split("\n"), 1), source)
        if built_last:
            lock = replace(lock, pins=tuple(replace(pin, built_last=True) for pin in lock.pins), pip=Coverage.PARTIAL)
        complete = COMPLETE_MARK in source.text and not lock.remarks
        return replace(lock, pip=Coverage.LOCKED) if complete else lock


def read_lines(lines: Iterable[tuple[int | None, str]], source: LockFile) -> Lock:
    """Read numbered lines of requirements, and the files that they include. Other formats embed such lines too."""
    reader = _Reader(is_spec=source.is_spec)
    reader.read(lines, source.name, source.folder, (os.path.realpath(source.name),), optional=False)
    coverage = coverage_of(reader.pins)
    built = {pin for pin in reader.pins if pin.name and _is_conda_build_folder(pin)}
    unknown = [pin.name for pin in reader.pins if pin in built and not pin.spec]
    message = (
        f"This file gives conda's build folder and no version for {counted(len(unknown), 'package')}: "
        f"{first_few(unknown)}."
    )
    return Lock(
        pins=tuple(replace(pin, url="", hashes=()) if pin in built else pin for pin in reader.pins),
        # An unreadable line could name any package, so no installed package can be reported as extra.
        pip=min(coverage, Coverage.PARTIAL) if reader.unreadable else coverage,
        pip_options=tuple(reader.options),
        unreadable_lines=tuple(reader.unreadable),
        caveats=(cannot_vouch(source.name, message),) if unknown else (),
    )


def _is_conda_build_folder(pin: Pin) -> bool:
    return bool(not pin.editable and _BUILD_FOLDER.match(pin.url) and not os.path.exists(local_path(pin.url) or ""))


def _logical_lines(lines: Iterable[tuple[int | None, str]]) -> Iterator[tuple[int | None, str]]:
    """Join the lines that end in a backslash, and yield each result with the number of its first line."""
    first, parts = None, []
    for number, line in lines:
        first = first or number
        line = line.strip()
        continues = line.endswith("\\") and not line.startswith("#")
        parts.append(line.removesuffix("\\") if continues else line)
        if not continues and line:
            yield first, " ".join(parts).strip()
        if not continues and (line or len(parts) == 1):
            first, parts = None, []
    if parts:
        yield first, " ".join(parts).strip()


class _Reader:
    """Collects the contents of a requirements file and of the files that it includes."""

    def __init__(self, *, is_spec: bool) -> None:
        self._is_spec = is_spec
        self.pins: list[Pin] = []
        self.options: list[str] = []
        self.unreadable: list[UnreadableLine] = []
        self._included = 0

    def read(
        self,
        lines: Iterable[tuple[int | None, str]],
        file: str,
        folder: Path,
        chain: tuple[str, ...],
        optional: bool,
    ) -> None:
        """Read one file. `chain` holds the real paths of this file and of those that include it, to detect cycles."""
        previous = ""
        for number, line in _logical_lines(lines):
            text = re.split(r"(?:^|\s)#", line, maxsplit=1)[0].strip() if "#" in line else line
            option = _OPTION.fullmatch(text)
            flag, value = (_LONG_NAMES.get(option[1], option[1].lower()), option[2]) if option else ("", text)
            try:
                if flag in ("--requirement", "--constraint"):
                    self._include(value, file, number, folder, chain, optional or flag == "--constraint")
                elif flag in _GLOBAL_OPTIONS:
                    self._add_option(flag, value, folder)
                elif flag not in ("", "--editable"):
                    raise ValueError(f"{flag} is not an option of requirements files")
                elif text:
                    pin = _pin(value, folder, editable=bool(flag), is_spec=self._is_spec)
                    if not pin.name and (comment := _EDITABLE_COMMENT.match(previous)):
                        pin = replace(pin, name=comment[1], spec=f"=={comment[2]}")
                    self.pins.append(replace(pin, optional=optional, file=file, line=number))
            except ValueError as error:
                self.unreadable.append(UnreadableLine(file, number, text, str(error)))
            previous = line

    def _add_option(self, flag: str, value: str, folder: Path) -> None:
        if flag == "--find-links" and "://" not in value and os.path.exists(folder / value):
            value = (folder / value).absolute().as_uri()
        if flag != "--require-hashes":
            self.options.append(f"{flag} {value}".strip())

    def _include(
        self, value: str, file: str, line: int | None, folder: Path, chain: tuple[str, ...], optional: bool
    ) -> None:
        value = value.strip("'\"")
        if re.match(r"https?://", value):
            raise ValueError("envkit does not download included files")
        path = folder / re.sub(r"^file:(//)?", "", value)
        if os.path.realpath(path) in chain:
            raise InputError(file, f"has a loop of includes: it includes {path}, which includes it in turn", line)
        self._included += 1
        if self._included > MAX_INCLUDED_FILES:
            raise InputError(file, f"includes too many other files; the limit is {MAX_INCLUDED_FILES}", line)
        if not os.path.isfile(path):
            raise InputError(file, f"includes {path}, which is not a file", line)
        lines = enumerate(read_text(path).split("\n"), 1)
        self.read(lines, str(path), path.parent, (*chain, os.path.realpath(path)), optional)


def _pin(text: str, folder: Path, *, editable: bool, is_spec: bool) -> Pin:
    requirement, *rest = re.split(r"(?<!\s)\s+(?=--\w|-[fiC]\s)", text)
    hashes, options = [], []
    for option in rest:
        if match := re.fullmatch(r"--hash[= ]\s*(\w+:[0-9a-f]+)", option.lower()):
            hashes.append(match[1])
        elif option.startswith("--hash"):
            raise ValueError("its hash is not of the form sha256:HEX")
        elif option.startswith(("--config-settings", "-C")):
            options.append(option)
        elif is_spec:
            raise ValueError(
                f"{option.split()[0]} has no effect after a requirement. Delete it, or give it its own line"
            )
    if editable and requirement.startswith(("'", '"')):
        requirement = shlex.split(requirement)[0]
    pin = pin_from_requirement(requirement, folder, editable=editable)
    return replace(pin, hashes=(*pin.hashes, *hashes), options=tuple(options))
