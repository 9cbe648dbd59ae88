"""Words the findings of failed imports."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from envkit.checks.imports.shadowing import IMPORT_SHADOWED
from envkit.checks.linking.library_names import SYSTEM_LIBRARY
from envkit.checks.topics import import_of, named, requirements_of
from envkit.environment.elf import needed_by
from envkit.process import last_lines
from envkit.rules import Clues, Finding, Fix
from envkit.rules.shared import IMPORT_FAILED
from envkit.smoke.modules.attempts import Attempt, Frame
from envkit.smoke.modules.blame import Blame
from envkit.smoke.modules.circumstances import Circumstance
from envkit.smoke.modules.installed import Installed
from envkit.smoke.modules.planning import Module
from envkit.wording import first_few

_SHOWN_FRAMES = 3
_SHOWN_OUTPUT_LINES = 4
_SHOWN_FOLLOWERS = 8
_LONGEST_ERROR = 400


@dataclass(frozen=True, kw_only=True)
class Failure:
    """A failed import that is a fault."""

    attempt: Attempt
    blame: Blame
    circumstance: Circumstance | None = None
    # A file of the user's that the import read, and that may have made it fail.
    settings_file: str | None = None
    # The other modules that fail through this one, or in the same way.
    followers: tuple[Module, ...] = ()
    # The import fails only after other packages have been imported.
    works_alone: bool = False


def findings_of(failures: Sequence[Failure], installed: Installed) -> list[Finding]:
    """Return one finding for each failure, or for all that one variable, folder or file causes."""
    by_cause: dict[object, Failure] = {}
    for index, failure in enumerate(failures):
        variable = failure.circumstance if failure.circumstance and failure.circumstance.is_variable else None
        cause = variable or failure.blame.file or failure.circumstance or index
        first = by_cause.setdefault(cause, failure)
        if first is not failure:
            by_cause[cause] = replace(first, followers=(*first.followers, failure.attempt.module, *failure.followers))
    return [_finding(failure, installed) for failure in by_cause.values()]


def _finding(failure: Failure, installed: Installed) -> Finding:
    attempt, blame, circumstance = failure.attempt, failure.blame, failure.circumstance
    package = attempt.module.package
    where = _where(failure, installed)
    sentences = [f"import {attempt.module.name} fails{where}: {_error_of(attempt)}", blame.explanation]
    fix = blame.fix
    if circumstance:
        sentences.append(circumstance.explanation)
        if not blame.file:
            fix = circumstance.fix
        elif circumstance.is_variable:
            # Moving the file that is named is a smaller change than giving up the variable.
            fix = fix.otherwise(circumstance.fix)
    elif failure.settings_file and not blame.is_proof:
        sentences.append(f"The last of your files that it read is {failure.settings_file}.")
        fix = Fix.say(f"check {failure.settings_file}").otherwise(fix)
    if failure.works_alone:
        sentences.append("It works alone, and fails only after other packages have been imported.")
        fix = Fix.say(f"import {attempt.module.name} first").otherwise(fix)
    followers = [module for module in failure.followers if module.is_main]
    others = dict.fromkeys(module.package.name if module.package else module.name for module in followers)
    others.pop(package.name if package else "", None)
    involved = [*filter(None, [package]), *blame.packages]
    topics = {topic for each in involved for topic in (*each.topics, *installed.installer_of(each).topics)}
    last_frame = next(reversed(attempt.frames), None)
    names = [*blame.names, *(circumstance.names if circumstance else ()), *_libraries_named(attempt)]
    names += (name for each in involved for name in installed.absent_requirements(each))
    return blame.rule.finding(
        severity="warning" if failure.works_alone else "error",
        subject=_subject(failure),
        message=" ".join(filter(None, sentences)),
        fix=fix,
        file=last_frame.file if last_frame else None,
        line=(last_frame.line or None) if last_frame else None,
        evidence=_evidence(attempt),
        symptoms=(f"{first_few(list(others), _SHOWN_FOLLOWERS)} cannot be imported either",) if others else (),
        clues=Clues(
            explains=import_of(attempt.module.name, *(module.name for module in failure.followers)),
            follows=named(*topics, *names) | requirements_of(*topics),
        ),
    )


def _subject(failure: Failure) -> str:
    module = failure.attempt.module
    if failure.blame.rule is IMPORT_SHADOWED and failure.blame.file:
        return os.path.basename(failure.blame.file.removesuffix("/__init__.py"))
    if (
        module.is_standard
        and failure.blame.rule is IMPORT_FAILED
        and failure.circumstance
        and failure.circumstance.is_variable
    ):
        return failure.circumstance.names[0]
    return module.package.name if module.package else module.name


def _where(failure: Failure, installed: Installed) -> str:
    """Return the words that say whose module failed. There are none if another copy of it may be the one that ran."""
    module = failure.attempt.module
    ran_another_copy = any(installed.is_stray(frame.file) for frame in failure.attempt.frames[:1])
    if ran_another_copy:
        return ""
    if module.is_standard:
        return f" in the standard library of {installed.python}"
    return f" in {module.package.label}" if module.package else ""


def _error_of(attempt: Attempt) -> str:
    """Return the error as one sentence. A long message is shortened at a space, so that no secret is cut in half."""
    if attempt.death:
        return f"Python {attempt.death.ending}."
    text = " ".join(attempt.root.text.split()) if attempt.root else ""
    if len(text) > _LONGEST_ERROR:
        return f"{text[:_LONGEST_ERROR].rpartition(' ')[0]} ..."
    return text if text.endswith((".", "?", "!")) else f"{text}."


def _libraries_named(attempt: Attempt) -> list[str]:
    words = (word.strip(":'\"`(),") for word in (attempt.root.message.split() if attempt.root else ()))
    named = [name for word in words if ".so" in word for name in (word, os.path.basename(word))]
    # An undefined symbol is reported with the module that needs it, and not with the library that lacks it.
    module = attempt.root.path if attempt.root else ""
    needed = needed_by(module) if module.endswith(".so") else ()
    return [*named, *(name for name in needed if not SYSTEM_LIBRARY.match(name))]


def _evidence(attempt: Attempt) -> tuple[str, ...]:
    lines = [line for frame in attempt.frames[-_SHOWN_FRAMES:] for line in _frame_lines(frame)]
    if attempt.death and attempt.death.frames and attempt.death.frames[-1].is_import_system:
        lines.append(f"while loading the compiled module {attempt.death.newest_module}")
    # A module that ends the process has usually printed its reason.
    if attempt.death or (attempt.root and attempt.root.is_a("SystemExit")):
        lines += last_lines(attempt.output, _SHOWN_OUTPUT_LINES)
    return tuple(lines)


def _frame_lines(frame: Frame) -> list[str]:
    place = f'File "{frame.file}", line {frame.line}, in {frame.function}'
    return [place, f"  {frame.source}"] if frame.source else [place]
