"""Checking that the files and folders which a script names exist.

A missing file is an error only if the folder in which the job will look for it is here. Paths that lead to no known
folder may be those of another machine, and are reported together.
"""

import difflib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from envkit.files import list_folder
from envkit.jobs.launchers.programs import UTILITIES
from envkit.jobs.launchers.script import Script
from envkit.jobs.project import DATA_FILE, as_shown, known_ending
from envkit.jobs.rules.needed_files import CONFIG_SUFFIXES, Kind, Need, needed_files
from envkit.jobs.rules.path_forms import check_path_forms
from envkit.jobs.shell.words import HOME_FOLDER, PLACEHOLDER, PROJECT_FOLDER, SUBMIT_FOLDER, Word, absolute, printable
from envkit.jobs.spelling import differ_only_in_digits
from envkit.rules import Finding, Fix, Severity
from envkit.rules.shared import FILE_NOT_FOUND, PROGRAM_NOT_FOUND
from envkit.schedulers.known import SLURM
from envkit.wording import first_few

# After one of these commands, files may exist that lint does not see.
_BRINGS_FILES = re.compile(r"git (clone|checkout|pull|submodule)|(cp|rsync|scp|mv|ln|tar|unzip|wget|curl|jupyter) ")
# These are seldom kept in a repository, so their absence from one says little.
_SELDOM_COMMITTED = (Kind.ACTIVATION_SCRIPT, Kind.IMAGE, Kind.FOLDER, Kind.OUTPUT_FOLDER, Kind.ARGUMENT)
_SYSTEM_FOLDERS = ("usr", "opt", "var", "etc", "dev", "proc", "sys")
_TOP_FOLDERS = (*_SYSTEM_FOLDERS, "bin", "lib", "tmp", "home", "mnt", "scratch", "work", "data", "app", "workspace")
_IN_THE_PROJECT = (SUBMIT_FOLDER, PROJECT_FOLDER)
_NEAR = 0.75
_MOST_ENTRIES_COMPARED = 2000


@dataclass(kw_only=True)
class PathResults:
    findings: list[Finding] = field(default_factory=list)
    # The first line of each path that is missing, and that may be right on another machine.
    elsewhere: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class _Absence:
    """What is there in place of a missing path."""

    # The folder that should have it.
    folder: Path | None = None
    # What was probably meant.
    similar: str | None = None
    # The job will look in this very folder, and not in a copy of it.
    is_exact: bool = False


def check_paths(script: Script, *, is_program_here: bool) -> PathResults:
    """Check each path. If the job's program is here, the paths that lead nowhere share one warning."""
    results = PathResults()
    needs = list(needed_files(script))
    for need in needs:
        _check(script, need, results)
    if results.elsewhere and is_program_here:
        message = f"The job needs {first_few(list(results.elsewhere))}, which this machine does not have."
        fix = Fix.say("correct the path, or run lint where the job is submitted")
        line = min(results.elsewhere.values())
        results.findings.append(script.finding(FILE_NOT_FOUND, line, "paths", message, fix, "warning"))
    results.findings += [*_check_logs(script), *check_path_forms(script, needs)]
    reported = {finding.subject for finding in results.findings}
    results.findings += [finding for finding in _check_near_misses(script) if finding.subject not in reported]
    return results


def _check(script: Script, need: Need, results: PathResults) -> None:
    found, full, shown = (
        need.project.find(need.path, need.folder),
        absolute(need.path, need.folder),
        printable(need.path),
    )
    is_relative, is_contained = full.startswith(_IN_THE_PROJECT), need.command.place.may_see_other_files

    def report(message: str, fix: str, severity: Severity = "warning") -> None:
        rule = PROGRAM_NOT_FOUND if need.kind in (Kind.PROGRAM, Kind.MODULE) else FILE_NOT_FOUND
        results.findings.append(script.finding(rule, need.line, shown, message, Fix.say(fix), severity))

    if found and found.is_exact:
        if _lacks_permission(script, need, found.path):
            report(f"{shown} is run as a command, but is not executable.", "run it with bash or python, or chmod +x it")
    elif need.path.startswith("~/"):
        if need.is_strict:
            report(f"The shell does not expand this ~, so {shown} is not found.", "write $HOME in place of ~", "error")
    elif found:
        if need.kind in _SELDOM_COMMITTED:
            return
        if fault := _misplaced(need, found.path):
            report(fault, f"write the path that leads to {as_shown(found.path)}")
            return
        if full == need.path or is_contained or script.sourcing_lines:
            return
        if need.folder == HOME_FOLDER and script.scheduler.starts_at_home and need.kind is Kind.PROGRAM:
            message = f"A {script.scheduler.name} job starts in your home folder, where there is no {shown}."
            report(message, f'put cd "${script.scheduler.submit_folder_variable}" before this line')
        elif need.folder.rstrip("/") == HOME_FOLDER and need.kind is Kind.PROGRAM and need.path[0].isalpha():
            message = f"The script has changed to your home folder, where there is no {shown}."
            report(message, "cd to the project's folder")
        elif (
            is_relative
            and need.project.places(".", need.folder)
            and (need.is_strict or _starts_in_a_known_folder(need))
        ):
            message = f"From the folder in which the job seems to run, there is no {need.kind.value} {shown}."
            report(message, f"write the path that leads from there to {as_shown(found.path)}")
    elif (absence := _absence(need)).folder or absence.similar:
        where = f" in {as_shown(absence.folder)}" if absence.folder and absence.folder != Path.cwd() else ""
        fix = f"did you mean {absence.similar}?" if absence.similar else "correct the path, or create it"
        is_proved = absence.is_exact and need.is_strict and not is_contained and not _may_have_changed(script, need)
        report(f"The {need.kind.value} {shown} was not found{where}.", fix, "error" if is_proved else "warning")
    elif need.kind is Kind.OUTPUT_FOLDER:
        if is_relative and need.project.places(need.path, need.folder) and need.project.index.has_python:
            report(f"The folder {shown} does not exist, so the shell does not run this command.", f"mkdir -p {shown}")
    elif need.kind is Kind.ARGUMENT and (meant := _named_elsewhere(script, need)):
        report(f"The project nowhere else names {os.path.basename(shown)}.", f"did you mean {meant}?")
    elif need.kind is not Kind.ARGUMENT and not is_contained:
        # A relative path below a folder that is itself missing says nothing new.
        is_own_fact = full == need.path or (is_relative and need.kind in (Kind.ACTIVATION_SCRIPT, Kind.IMAGE))
        if is_own_fact and need.project.places(need.path, need.folder):
            results.elsewhere.setdefault(shown, need.line)


def _misplaced(need: Need, namesake: Path) -> str | None:
    """Return why a path that starts at a known folder misses the project's file of that name."""
    root, shown = need.project.index.root, printable(need.path)
    if need.path.startswith(PROJECT_FOLDER) and need.project.places(need.path, need.folder):
        return f"This path leads to {os.path.normpath(shown)}, where the project has no such file."
    if need.command.place.may_see_other_files:
        return None
    if Path(f"{root}{need.path}") == namesake and need.path.split("/")[1] not in _TOP_FOLDERS:
        return f"With its leading slash, {shown} starts at the root of the file system, and not in the project."
    places = need.project.places_in_copy(need.path, need.folder)
    is_absolute = not absolute(need.path, need.folder).startswith(_IN_THE_PROJECT)
    if places and is_absolute and namesake not in places and (need.is_strict or "/" in need.path):
        # A folder for a job's data often has the project's name too, and the project is then somewhere below it.
        inside = places[-1].relative_to(root)
        is_inner_folder = namesake.parts[-len(inside.parts) - 1 :] == (root.name, *inside.parts)
        if not is_inner_folder and (len(inside.parts) == 1 or list_folder(root / inside.parts[0])):
            return f"The path leads to {inside} in a copy of this project, which has no such file."
    entered = known_ending(need.folder)[-1:]
    is_bare_program = need.kind is Kind.PROGRAM and re.fullmatch(r"[\w-]+\.py", need.path)
    # A copy of the project may have any name, but its folders keep theirs.
    is_elsewhere = namesake.parent not in (root, *need.project.submit_folders) and [namesake.parent.name] != entered
    if entered and not places and is_absolute and is_bare_program and is_elsewhere:
        return f"The job runs in a folder {entered[0]}, but the project has {shown} in {as_shown(namesake.parent)}."
    return None


def _named_elsewhere(script: Script, need: Need) -> str | None:
    """Return the data file of nearly this name that the rest of the project mentions, if it never mentions this one."""
    name = os.path.basename(need.path)
    if not DATA_FILE.fullmatch(name):
        return None
    names = need.project.index.file_names_outside(Path(os.path.abspath(script.sources[0].path)))
    close = [] if name in names else difflib.get_close_matches(name, names, 2, 0.93)
    is_numbered_variant = close and differ_only_in_digits(close[0], name)
    return close[0] if len(close) == 1 and not is_numbered_variant and close[0] not in script.text else None


def _lacks_permission(script: Script, need: Need, path: Path) -> bool:
    is_run_directly = need.path == need.command.name and not {"bash", "sh"} & {
        c.name for c in script.commands if c.in_shell is need.command.in_shell
    }
    # A runner such as uv gives a Python file to Python.
    is_run_directly &= set(need.command.place.through) <= {"srun", "mpirun", "nohup"} and not script.unparsed_line
    may_be_changed = any(command.name == "chmod" for command in script.commands)
    return need.kind is Kind.PROGRAM and is_run_directly and not may_be_changed and not os.access(path, os.X_OK)


def _starts_in_a_known_folder(need: Need) -> bool:
    """Tell whether a config's path starts at the working folder. A bare one may start at a folder of configs."""
    return need.path.startswith(("./", "../")) or (
        "/" in need.path and bool(need.project.index.ending_with(need.path.split("/")[:1]))
    )


def _may_have_changed(script: Script, need: Need) -> bool:
    """Tell whether an earlier command may have brought the file, or changed the working folder."""
    earlier = script.commands[: script.commands.index(need.command)]
    is_relative = absolute(need.path, need.folder) != need.path
    has_sourced = is_relative and any(line < need.line for line in script.sourcing_lines)
    return has_sourced or any(_BRINGS_FILES.match(" ".join([other.name, *other.texts, ""])) for other in earlier)


def _absence(need: Need) -> _Absence:
    places = need.project.places(need.path, need.folder)
    if absolute(need.path, need.folder).startswith(_IN_THE_PROJECT) and places:
        root = need.project.index.root
        parents = [
            place.parent for place in places if place.parent.is_relative_to(root) and os.path.isdir(place.parent)
        ]
        return _absence_in_project(need, parents, is_exact=True)
    if need.command.place.may_see_other_files or not places or not (existing := _telling_folder(places[0])):
        return _absence_in_project(need, _folders_of_a_copy(need), is_exact=False)
    similar = _similar_entry(existing, places[0].relative_to(existing).parts[0])
    if need.kind is Kind.ARGUMENT and not similar:
        return _Absence()
    return _Absence(folder=existing, similar=similar, is_exact=True)


def _telling_folder(path: Path) -> Path | None:
    """Return the nearest folder above a path that exists, unless it is one that most machines have."""
    existing = next(filter(os.path.isdir, path.parents), path)
    depth = len(existing.parts) - 1
    is_common = depth < (3 if existing.parts[1:2] and existing.parts[1] in _SYSTEM_FOLDERS else 2)
    is_common |= Path.home().is_relative_to(existing) or (existing.parent == Path.home() and existing.name[0] == ".")
    return None if is_common else existing


def _folders_of_a_copy(need: Need) -> list[Path]:
    """Return the project's folders for which the path's own folder may stand, in a copy that is elsewhere."""
    index, ending = need.project.index, known_ending(absolute(need.path, need.folder))
    is_bare = "/" not in need.path.removeprefix("./") and not PLACEHOLDER.search(need.path)
    if need.path.startswith(("/etc/", "/usr/", "/opt/")):
        return []
    is_at_top = is_bare or ending[-2:-1] == [index.root.name]
    in_copy = [place.parent for place in need.project.places_in_copy(need.path, need.folder)]
    folders = [*in_copy, *index.ending_with(ending[-2:-1]), *([index.root] if is_at_top else [])]
    return list(filter(os.path.isdir, folders))


def _absence_in_project(need: Need, parents: Sequence[Path], *, is_exact: bool) -> _Absence:
    index, ending = need.project.index, known_ending(need.path)
    name, suffix = ending[-1], Path(ending[-1]).suffix
    if "bin" in ending or need.kind is Kind.ACTIVATION_SCRIPT or not (suffix or is_exact):
        return _Absence()
    for parent in parents:
        if similar := _similar_entry(parent, name):
            is_only_a_hint = need.kind in _SELDOM_COMMITTED
            if is_only_a_hint and differ_only_in_digits(similar, name):
                # Runs and checkpoints are numbered, and only some of them are kept.
                return _Absence()
            return _Absence(folder=parent, similar=similar, is_exact=is_exact and not is_only_a_hint)
    namesakes = index.ending_with([name]) if suffix else []
    if suffix in CONFIG_SUFFIXES and len(ending) > 2 and not namesakes:
        # The config that was meant may have the name of what the path takes for its folder.
        namesakes = index.ending_with([ending[-3], f"{ending[-2]}{suffix}"])
    moved = str(as_shown(namesakes[0])) if len(namesakes) == 1 else None
    if need.kind in _SELDOM_COMMITTED or not index.has_python:
        return _Absence(similar=moved if is_exact and need.kind is Kind.ARGUMENT and len(ending) > 1 else None)
    if holders := [parent for parent in parents if any(entry.endswith(suffix) for entry in list_folder(parent))]:
        # A bare name may be in any folder from which the job is submitted.
        return _Absence(folder=holders[0], similar=moved, is_exact=is_exact and len(ending) > 1)
    is_expected_here = is_exact and suffix in (".py", ".sh", ".yaml", ".yml")
    return _Absence(folder=index.root if is_expected_here else None, similar=moved)


def _similar_entry(folder: Path, name: str) -> str | None:
    """Return the entry whose name is nearly this one, or is this one with another ending."""
    entries, suffix = list_folder(folder), Path(name).suffix
    stem = name.removesuffix(suffix).removesuffix(suffix)
    if len(entries) > _MOST_ENTRIES_COMPARED:
        return None
    alike = {entry.removesuffix(suffix): entry for entry in entries if Path(entry).suffix == suffix}
    close = [alike[other] for other in difflib.get_close_matches(stem, alike, 1, _NEAR)]
    endings = {"": (".py", ".sh"), ".yml": (".yaml",), ".yaml": (".yml",), ".json": (".jsonl",), ".jsonl": (".json",)}
    return next(
        (entry for entry in (*(stem + end for end in endings.get(suffix, ())), *close) if entry in entries), None
    )


def _check_logs(script: Script) -> Iterator[Finding]:
    options, scheduler = script.allocation.options, script.scheduler
    start = absolute(options.text("chdir") or ".", SUBMIT_FOLDER)
    logs = {os.path.dirname(option.value.text): option for name in ("error", "output") if (option := options.get(name))}
    for folder, option in logs.items():
        places = [] if re.search(r"[%$<{:]", folder) else script.project.places(folder, start)
        if scheduler.needs_shebang and option.value.text.startswith("~"):
            message = "No shell reads this line, so ~ is not your home folder, and the log cannot be written."
            yield script.finding(
                FILE_NOT_FOUND, option.line, folder, message, Fix.say("write the path in full"), "warning"
            )
        elif scheduler.needs_shebang and option.value.text.endswith("/"):
            message = "This is a folder, so Slurm cannot open it as the job's log."
            yield script.finding(FILE_NOT_FOUND, option.line, folder, message, Fix.say("add a name such as %j.out"))
        elif scheduler is SLURM and re.search(r"%[jJAa]", folder):
            message = f"The folder {folder} differs for each job, so it does not exist. {scheduler.without_log_folder}"
            fix = Fix.say("put the pattern in the file's name")
            yield script.finding(FILE_NOT_FOUND, option.line, folder, message, fix, "warning")
        elif folder and places and not any(map(os.path.isdir, places)) and not script.is_embedded:
            is_for_this_machine = not folder.startswith("/") or _telling_folder(places[0])
            if is_for_this_machine:
                message = f"The folder {folder} for the job's log does not exist. {scheduler.without_log_folder}"
                fix = Fix.run("mkdir", "-p", folder, intro="before you submit, and not inside the script")
                yield script.finding(FILE_NOT_FOUND, option.line, folder, message, fix, "warning")


def _check_near_misses(script: Script) -> Iterator[Finding]:
    """Report a config or a program that is nearly one of the project's, even where lint cannot tell how it is used."""
    followed = {launch.command for launch in script.launches}
    others = (command for command in script.commands if command not in followed and command.name not in UTILITIES)
    words = [*(value for _, value in script.assignments), *(word for command in others for word in command.words[1:])]
    substituted = script.nodes("command_substitution")
    words += (Word.at(path, line) for line, text in substituted for path in re.findall(r"python\S* +(\S+\.py)", text))
    for word in {word.text: word for word in words}.values():
        ending = known_ending(word.text) if re.fullmatch(r"[^\s=]+/[\w.-]+\.(ya?ml|py|sh)", word.text) else []
        is_named_once = len(ending) > 1 and script.text.count(ending[-1]) == 1
        if is_named_once and not script.project.index.ending_with(ending[-2:]):
            moved = [str(as_shown(path)) for path in script.project.index.ending_with(ending[-1:])]
            for folder in filter(os.path.isdir, script.project.index.ending_with(ending[-3:-1])):
                if similar := _similar_entry(folder, ending[-1]) or (len(moved) == 1 and moved[0]):
                    message, shown = f"There is no {ending[-1]} in {as_shown(folder)}.", printable(word.text)
                    fix = Fix.say(f"did you mean {similar}?")
                    yield script.finding(FILE_NOT_FOUND, word[-1:].line, shown, message, fix, "warning")
                    break
