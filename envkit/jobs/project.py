"""The project around a job script, in which lint looks for the files that the script names.

lint cannot know from which folder the job is submitted, nor whether the job runs on this machine. So a file is also
looked for under the end of its path, and each result says how sure it is.
"""

import copy
import itertools
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from envkit.files import STDIN, list_folder, read_head
from envkit.jobs.batch.directives import DIRECTIVE
from envkit.jobs.shell.words import HOME_FOLDER, PLACEHOLDER, PROJECT_FOLDER, SUBMIT_FOLDER, UNKNOWN, absolute
from envkit.jobs.sources import MAX_BYTES

MAX_ENTRIES = 50_000
# A folder with more entries than this holds data, and is not searched.
_MAX_ENTRIES_OF_A_FOLDER = 3000
_MARKS_A_ROOT = (".git", ".hg", "pyproject.toml", "setup.py")
_MARKS_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}
_NOT_SEARCHED = ("node_modules", "__pycache__", "site-packages")
_MAX_FILES_READ = 3000
_SCRIPTS = (".sh", ".bash", ".slurm", ".sbatch", ".pbs", ".lsf", ".job", ".slrm", ".sb", ".sub", ".qsub", ".bsub")
_SCRIPTS_AND_NOTES = (*_SCRIPTS, ".md", ".py", ".env", "Makefile")
DATA_FILE = re.compile(r"(?<![\w.-])[\w.-]{6,80}\.(?:txt|csv|tsv|jsonl?|parquet|h5|hdf5|np[yz]|pkl|sif)\b")
_CODE = (".py", ".yaml", ".yml", ".gin", ".toml")


@dataclass(frozen=True)
class Found:
    path: Path
    # False if the job may use another file, such as a copy of this one on another machine.
    is_exact: bool
    # Other files of the project fit as well.
    is_ambiguous: bool = False


def walk(top: Path) -> Iterator[Path]:
    """Yield the files and folders under a folder, shallow ones first. Hidden folders and environments are left out."""
    waiting = deque([top])
    while waiting:
        folder = waiting.popleft()
        names = list_folder(folder)
        if len(names) <= _MAX_ENTRIES_OF_A_FOLDER and _MARKS_AN_ENVIRONMENT.isdisjoint(names):
            for path in (folder / name for name in names):
                yield path
                is_searched = not path.name.startswith(".") and path.name not in _NOT_SEARCHED
                if is_searched and os.path.isdir(path) and not os.path.islink(path):
                    waiting.append(path)


def project_root(script: Path, working_folder: Path) -> Path:
    """Return the top folder of the script's repository, or else the working folder if the script is below it."""
    folder, here = Path(os.path.abspath(script)).parent, Path(os.path.abspath(working_folder))
    below_home = [path for path in (folder, *folder.parents[:-1]) if not Path.home().is_relative_to(path)]
    for marker in _MARKS_A_ROOT:
        if root := next((path for path in below_home if os.path.lexists(path / marker)), None):
            return root
    return here if here in below_home else folder


class FileIndex:
    """The files and folders of a project, by name. They are listed only when first needed."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        paths = defaultdict(list)
        for _, path in zip(range(MAX_ENTRIES), walk(self.root), strict=False):
            paths[path.name].append(path)
        return dict(paths)

    def ending_with(self, parts: Sequence[str]) -> list[Path]:
        """Return the paths whose last parts are these."""
        named = self._by_name.get(parts[-1], []) if parts else []
        return [path for path in named if list(path.parts[-len(parts) :]) == list(parts)]

    @cached_property
    def has_python(self) -> bool:
        return any(name.endswith(".py") for name in self._by_name)

    @cached_property
    def _texts(self) -> dict[Path, str]:
        """The start of each file that may be a script, or may tell how to submit one."""
        names = (name for name in self._by_name if name.endswith(_SCRIPTS_AND_NOTES))
        paths = itertools.islice((path for name in names for path in self._by_name[name]), _MAX_FILES_READ)
        return {path: read_head(path, 2**16).decode(errors="replace") for path in paths}

    @cached_property
    def scripts(self) -> dict[Path, str]:
        return {path: text for path, text in self._texts.items() if path.suffix in _SCRIPTS}

    @cached_property
    def job_scripts(self) -> dict[Path, str]:
        return {path: text for path, text in self.scripts.items() if DIRECTIVE.search(text)}

    def is_submitted(self, name: str) -> bool:
        """Tell whether a script or a note of the project may give a job script of this name options of its own."""
        return any(name in text for text in self._texts_with_sbatch_options)

    @cached_property
    def _texts_with_sbatch_options(self) -> list[str]:
        return [text for text in self._texts.values() if re.search(r"\bsbatch +(-|\\|\"?\$)", text)]

    def file_names_outside(self, script: Path) -> set[str]:
        """Return the names of data files that the project's other scripts, programs and notes mention."""
        return {name for path, names in self._data_files.items() if path != script for name in names}

    @cached_property
    def _data_files(self) -> dict[Path, set[str]]:
        return {path: set(DATA_FILE.findall(text)) for path, text in self._texts.items()}

    @cached_property
    def _words(self) -> set[str] | None:
        """The words of the project's programs and configs, in lower case. None if there are too many to read."""
        paths = [path for name, named in self._by_name.items() if name.endswith(_CODE) for path in named]
        if len(paths) > _MAX_FILES_READ:
            return None
        words = {os.path.splitext(name)[0] for name in self._by_name}
        for path in paths:
            words.update(re.findall(r"\w[\w-]*", read_head(path, MAX_BYTES).decode(errors="replace")))
        return {word.lower().replace("-", "_") for word in words}

    def lacks_word(self, word: str) -> bool:
        """Tell whether no program or config of the project has this word, and no file has it as its name."""
        return self._words is not None and word.lower().replace("-", "_") not in self._words

    @cached_property
    def variables_set(self) -> set[str]:
        """The variables that some file of the project may pass to a job."""
        submits = re.compile(r"^[^#\n]*\b(sbatch|qsub|bsub|bash .*\.sh)\b", re.MULTILINE)
        assigned = re.compile(r"""(?<![\w$-])(\w+)(?:=|["']\]? ?[:=])|(?:export|for) +(\w+)""")
        names: set[str] = set()
        for path, text in self._texts.items():
            starts_python = path.suffix not in (".md", ".py") and re.search(r"\.py\b", text)
            # A script that does its own work, and starts no other script, passes nothing on.
            if submits.search(text) or not (path in self.job_scripts or (starts_python and "export" not in text)):
                names.update(one or other for one, other in assigned.findall(text))
        return names


class Project:
    def __init__(self, script: Path, index: FileIndex) -> None:
        self.index = index
        folder = Path.cwd() if script == STDIN else Path(os.path.abspath(script)).parent
        inside = [path for path in folder.parents if path.is_relative_to(index.root)]
        # The folders from which the job may be submitted, most likely first.
        self.submit_folders = list(dict.fromkeys([folder, Path.cwd(), *inside, *folder.parents[:2], index.root.parent]))

    def folders_with(self, path: str, folder: str) -> set[Path]:
        """Return the submit folders from which a relative path exists."""
        places = self.places(path, folder) if absolute(path, folder).startswith(SUBMIT_FOLDER) else []
        return {base for base, place in zip(self.submit_folders, places, strict=False) if os.path.exists(place)}

    def other_jobs(self, script: Path) -> list[str]:
        """Return the text of each job script of the project but this one."""
        return [text for path, text in self.index.job_scripts.items() if path.resolve() != script.resolve()]

    def submitted_where(self, path: str, folder: str) -> "Project":
        """Return the project with only those submit folders from which this path exists, if there are any."""
        narrowed = copy.copy(self)
        if fitting := self.folders_with(path, folder):
            narrowed.submit_folders = [base for base in self.submit_folders if base in fitting]
        return narrowed

    def places(self, path: str, folder: str) -> list[Path]:
        """Return where on this machine a path may lead, if the shell's working folder is `folder`."""
        start, slash, rest = absolute(path, folder).partition("/")
        if PLACEHOLDER.search(rest) or re.search(r"[*?{\n]", rest) or len(rest) > 4000:
            return []
        bases = {
            SUBMIT_FOLDER: self.submit_folders,
            PROJECT_FOLDER: [self.index.root],
            HOME_FOLDER: [Path.home()],
            "": [Path("/")] if slash else [],
        }
        return [Path(os.path.normpath(base / rest.lstrip("/"))) for base in bases.get(start, [])]

    def places_in_copy(self, path: str, folder: str) -> list[Path]:
        """Return what a path stands for here, if it leads through a folder that has the project's name."""
        parts, root = known_ending(absolute(path, folder)), self.index.root
        tops = (index for index, part in enumerate(parts[:-1]) if part.lower() == root.name.lower())
        return [root.joinpath(*parts[index + 1 :]) for index in tops]

    def as_the_shell_has_it(self, file: Path) -> str:
        """Return the path of one of the project's files, as a script learns it from $0."""
        full, root = Path(os.path.abspath(file)), self.index.root
        return f"{PROJECT_FOLDER}/{full.relative_to(root)}" if file != STDIN and full.is_relative_to(root) else UNKNOWN

    def find(self, path: str, folder: str) -> Found | None:
        """Return the file or folder that a path of the script refers to."""
        if not path:
            return None
        if exact := next(filter(os.path.exists, self.places(path, folder)), None):
            return Found(exact, is_exact=True)
        if in_copy := next(filter(os.path.exists, self.places_in_copy(path, folder)), None):
            return Found(in_copy, is_exact=False)
        parts = known_ending(absolute(path, folder))
        for length in range(len(parts), 0, -1):
            matches = self.index.ending_with(parts[-length:])
            near = [match for match in matches if match.parents[length - 1] in self.submit_folders]
            # Where the path goes on to the left, it stands for a copy of one of the folders that a job starts from.
            is_whole = length >= min(len(parts), len(known_ending(path))) or length > 1
            if near or (is_whole and len(matches) == 1):
                return Found((near or matches)[0], is_exact=False)
            if matches and is_whole:
                return Found(matches[0], is_exact=False, is_ambiguous=True)
        return None

    def find_file(self, path: str, folder: str) -> Found | None:
        found = self.find(path, folder)
        return found if found and not found.is_ambiguous and os.path.isfile(found.path) else None


def known_ending(path: str) -> list[str]:
    """Return the last parts of a path, back to the first one that is not known."""
    parts: list[str] = []
    for part in path.split("/"):
        if part == ".." and parts:
            parts.pop()
        elif PLACEHOLDER.search(part) or re.search(r"[*?{]", part):
            parts = []
        elif part not in ("", ".", ".."):
            parts.append(part)
    return parts


def as_shown(path: Path) -> Path:
    """Return a path relative to the current folder, if it is below that."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
