"""Paths that start in the wrong place: the spool folder, the working folder, or not where the others do."""

import itertools
import re
from collections.abc import Iterator, Sequence

from envkit.jobs.launchers.script import Script
from envkit.jobs.project import as_shown
from envkit.jobs.rules.needed_files import Kind, Need
from envkit.jobs.shell.words import HOME_FOLDER, SUBMIT_FOLDER, absolute, printable
from envkit.rules import Finding, Fix
from envkit.rules.shared import FILE_NOT_FOUND

_FINDS_ITSELF = re.compile(r"(dirname|readlink|realpath)\b.*\$\{?(0\b|BASH_SOURCE)")
_LACKS_ITS_SLASH = re.compile(r"(?:\./)?(home\d?|scratch|gpfs|lustre|mnt|nfs|cluster|[Uu]sers)/[^/]+/[^/]")


def check_path_forms(script: Script, needs: Sequence[Need]) -> Iterator[Finding]:
    yield from _check_own_path(script)
    yield from _check_joined_paths(script)
    yield from _check_leading_slashes(script, needs)
    yield from _check_submit_folder(script, needs)


def _check_own_path(script: Script) -> Iterator[Finding]:
    """Report a job script that looks for other files beside itself. The scheduler runs a copy of it."""
    variable, source = script.scheduler.submit_folder_variable, script.sources[0]
    if not script.directives.are_present or re.search(
        rf"{variable}|scontrol show job|(?m:^[^#\n]*\bsbatch\b.*\$\{{?(0|BASH_SOURCE))", source.text
    ):
        return
    for line, text in script.nodes("command_substitution"):
        if line <= len(source.lines) and "dirname" in source.text and _FINDS_ITSELF.search(text):
            message = f"{script.scheduler.name} runs a copy of the script, so this is its spool folder, and not yours."
            yield script.finding(FILE_NOT_FOUND, line, "$0", message, Fix.say(f"start from ${variable}"), "warning")
            return


def _check_joined_paths(script: Script) -> Iterator[Finding]:
    """Report a path that has a whole absolute path in its middle, as in `../$SLURM_SUBMIT_DIR`."""
    joined = re.compile(f"[\\w.{HOME_FOLDER}{SUBMIT_FOLDER}]/+[{HOME_FOLDER}{SUBMIT_FOLDER}]")
    for command in script.commands:
        word = next((word for word in command.words if joined.search(word.text)), None)
        if word and command.name != "echo" and ":" not in word.text:
            message = "A variable in this path holds an absolute path already, so nothing may stand before it."
            fix = Fix.say("start the path with that variable")
            yield script.finding(FILE_NOT_FOUND, word.line or command.line, "path", message, fix, "warning")
            return


def _check_leading_slashes(script: Script, needs: Sequence[Need]) -> Iterator[Finding]:
    """Report a relative path that starts as a cluster's absolute paths do, or as another path of the script does."""
    paths = {need.path: need.line for need in needs if not need.command.place.may_see_other_files}
    for launch in (launch for launch in script.launches if not launch.place.may_see_other_files):
        paths |= {word.text: word.line for word in launch.options.rest if word.line}
    starts = set(re.findall(r"""[\s="']/(\w+/\w+/\w+)/""", script.text))
    for path, line in paths.items():
        parts = path.removeprefix("./").split("/")
        is_meant_absolute = _LACKS_ITS_SLASH.match(path) or "/".join(parts[:3]) in starts
        if is_meant_absolute and not script.project.index.ending_with(parts[:1]):
            message = f"{printable(path)} starts in the working folder, and seems meant to start at /{parts[0]}."
            yield script.finding(FILE_NOT_FOUND, line, "slash", message, Fix.say("start the path with /"), "warning")


def _check_submit_folder(script: Script, needs: Sequence[Need]) -> Iterator[Finding]:
    """Report two relative paths that each exist, but not from the same folder."""
    project = script.project
    kinds = (Kind.PROGRAM, Kind.SOURCED_FILE, Kind.JOB_SCRIPT, Kind.FOLDER)
    certain = [need for need in needs if need.kind in kinds and not need.command.place.may_see_other_files]
    relative = [need for need in certain if absolute(need.path, need.folder).startswith(SUBMIT_FOLDER)]
    starts = [(need, project.folders_with(need.path, need.folder)) for need in sorted(relative, key=lambda n: n.line)]
    for (first, of_first), (second, of_second) in itertools.combinations([pair for pair in starts if pair[1]][:20], 2):
        if of_first.isdisjoint(of_second) and not script.sourcing_lines:
            message = (
                f"{printable(second.path)} exists only from the folder {as_shown(min(of_second))}, but "
                f"{printable(first.path)} on {script.describe_line(first.line)} only from {as_shown(min(of_first))}."
            )
            fix = Fix.say("write both paths from the folder in which you submit the job")
            yield script.finding(FILE_NOT_FOUND, second.line, "folder", message, fix, "warning")
            return
