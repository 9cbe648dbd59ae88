"""Faults that show as the environment is activated, or as its Python starts."""

import os
import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from envkit.checks.discovery import Context, static_rule
from envkit.checks.fixes import without_entry
from envkit.checks.imports.stopping_hooks import stopping_hook
from envkit.checks.imports.stopping_variables import stopping_variables
from envkit.checks.topics import named
from envkit.environment.layers import path_files, venv_settings
from envkit.environment.model import Inventory
from envkit.environment.target_python import python_path
from envkit.files import is_inside, read_small
from envkit.packages.versions import NumericVersion
from envkit.process import last_lines
from envkit.rules import Clues, Family, Finding, Fix, Rule, Topic
from envkit.rules.shared import PYTHON_BROKEN
from envkit.site_file import site_files
from envkit.wording import first_few

ACTIVATION_FAILED = Rule(
    id="activation-failed",
    family=Family.IMPORTS,
    meaning="A script in `etc/conda/activate.d` exits or hangs.",
    harm="`conda activate` runs the same script, so the job's shell exits or hangs too.",
    remedy="Fix or remove that script.",
)
STARTUP_HOOK_BROKEN = Rule(
    id="startup-hook-broken",
    family=Family.IMPORTS,
    severity="warning",
    meaning="A `.pth` file fails as Python starts.",
    harm="Each rank prints a traceback, and runs without whatever the file should set up.",
    remedy="Remove the file, or reinstall its package.",
)

_BROKEN_PTH_FILE = re.compile(r"Error processing line \d+ of (.+\.pth):")
_LIBRARY_NAME = re.compile(r"lib[\w+.-]*\.so[\d.]*\d|lib[\w+.-]*\.so")


class _Diagnosis(NamedTuple):
    cause: str
    fix: Fix | None
    follows: frozenset[Topic] = frozenset()
    strays: tuple[str, ...] = ()


@static_rule(order=10)
def check_activation(context: Context) -> Iterator[Finding]:
    activation = context.facts.activation
    if activation.module_failed:
        yield ACTIVATION_FAILED.finding(
            subject="module load",
            message=f"The modules that the site file lists do not load, so the checks ran without them and without the "
            f"environment's activation scripts. The module command says: {activation.failure}",
            fix=Fix.say(f"correct the modules in {' or '.join(map(str, site_files()))}"),
        )
    elif failure := activation.failure:
        yield ACTIVATION_FAILED.finding(
            subject="activate.d",
            message=f"Activating the environment fails: {failure} The checks ran without its activation scripts.",
            fix=Fix.say(f"look for the script that fails in {context.facts.target.prefix}/etc/conda/activate.d"),
        )


@static_rule(order=20)
def check_python_starts(context: Context) -> Iterator[Finding]:
    facts = context.facts
    if not facts.has_python:
        return
    interpreter, failure = facts.interpreter, facts.interpreter.failure
    series = NumericVersion.parse(facts.inventory.python).series
    if failure:
        problem = failure.ending
    elif link := _dangling_site_folder(context):
        yield PYTHON_BROKEN.finding(
            subject="site-packages",
            message=f"{link} is a link to {os.readlink(link)}, which does not exist, so every package is gone.",
            fix=Fix.say("mount or restore that folder, or delete the link and install the packages again"),
            file=link,
        )
        return
    elif facts.target.is_venv and series and interpreter.series != series:
        problem = f"is Python {interpreter.series}, but the venv is set up for Python {series}"
    elif not interpreter.sees_packages_of(facts.inventory):
        problem = f"uses {interpreter.prefix} as its sys.prefix, and sees none of the environment's packages"
    else:
        return
    diagnosis = _diagnose(context, failure.output if failure else "")
    yield PYTHON_BROKEN.finding(
        subject="python",
        message=f"{facts.target.python} {problem}. {diagnosis.cause}".strip(),
        fix=diagnosis.fix,
        evidence=failure.tail(4) if failure else (),
        clues=Clues(follows=diagnosis.follows, strays=diagnosis.strays),
    )


def _dangling_site_folder(context: Context) -> str | None:
    """Return site-packages, or a folder above it, if it is a link to a place that was purged or is not mounted here."""
    series = NumericVersion.parse(context.facts.inventory.python).series
    site = context.facts.target.prefix / f"lib/python{series}/site-packages"
    return next((str(path) for path in (site, *site.parents[:2]) if path.is_symlink() and not path.exists()), None)


def _diagnose(context: Context, output: str) -> _Diagnosis:
    """Return the most likely reason why Python does not start properly. `output` is what it printed."""
    target, inventory, variables = context.facts.target, context.facts.inventory, context.facts.variables
    home = variables.get("PYTHONHOME")
    if home and os.path.realpath(home) != os.path.realpath(target.prefix):
        return _Diagnosis(f"PYTHONHOME={home} makes Python use another standard library.", Fix.unset("PYTHONHOME"))
    if target.is_conda and target.is_venv:
        settings_file = target.prefix / "pyvenv.cfg"
        cause = f"A venv was made on top of this conda environment, and left {settings_file}."
        return _Diagnosis(cause, Fix.run("rm", settings_file) + _reinstall_python(context))
    suspects = [e for e in python_path(variables) if f'File "{e}/' in output or os.path.isdir(f"{e}/encodings")]
    if suspects:
        fix = without_entry("PYTHONPATH", variables["PYTHONPATH"], lambda entry: os.path.abspath(entry) == suspects[0])
        return _Diagnosis(f"PYTHONPATH puts {suspects[0]} ahead of the standard library.", fix)
    series = NumericVersion.parse(inventory.python).series
    prefix = shlex.quote(str(target.prefix))
    recreate = Fix.say(f"python{series} --version && rm {prefix}/bin/python* && python{series} -m venv {prefix}")
    if target.is_venv and series and context.facts.interpreter.series != series:
        return _Diagnosis("The venv was made again with another Python, or its base was upgraded.", recreate)
    if stopping := stopping_variables(context.facts):
        settings = ", ".join(f"{name}={variables[name]}" for name in stopping)
        return _Diagnosis(f"It starts properly without {settings}.", Fix.unset(*stopping))
    if target.is_venv and not os.path.exists(target.python):
        base = venv_settings(target.prefix).get("home", "its base folder")
        return _Diagnosis(f"This venv was created from a Python in {base}, which no longer exists.", recreate)
    if not target.is_conda and not target.is_venv and os.path.islink(target.python):
        base = os.path.realpath(target.python)
        if not is_inside(base, os.path.realpath(target.prefix)):
            cause = f"It is a link to {base}, and {target.prefix}/pyvenv.cfg, which makes it a venv, is missing."
            return _Diagnosis(cause, Fix.run(base, "-m", "venv", "--without-pip", target.prefix))
    if undecodable := _undecodable_path_files(inventory, output):
        cause = f"Python cannot decode {first_few(undecodable)}, and reads every .pth file as it starts."
        return _Diagnosis(cause, context.fixes.delete(*undecodable), named(*undecodable), tuple(undecodable))
    if context.facts.interpreter.failure and (hook := stopping_hook(context.facts)):
        fix = Fix.say(f"correct what {hook} runs, or move that file away")
        return _Diagnosis(f"Python runs {hook} as it starts, and does not get past it.", fix, named(hook))
    return _Diagnosis("", _reinstall_python(context), named("python", *_LIBRARY_NAME.findall(output)))


def _reinstall_python(context: Context) -> Fix | None:
    python = next((package for package in context.facts.inventory.all_conda if package.name == "python"), None)
    return context.fixes.reinstall(python, "--deep") if python else None


def _undecodable_path_files(inventory: Inventory, output: str) -> list[str]:
    """Return the .pth files that stop Python, such as the binary ._x.pth that macOS puts beside x.pth."""
    files = [file for site in inventory.all_site_folders for file in path_files(site)]
    return [file for file in files if "\ufffd" in read_small(file)] if "UnicodeDecodeError" in output else []


@static_rule(order=30)
def check_pth_files(context: Context) -> Iterator[Finding]:
    facts = context.facts
    if not facts.has_python:
        return
    # In a venv, Python reads each .pth file twice.
    for path in dict.fromkeys(_BROKEN_PTH_FILE.findall(facts.interpreter.complaints)):
        is_owned = any(file.path == path for _, files in facts.recorded_files for file in files)
        is_stray = not is_owned and context.fixes.may_change(path)
        # The user may remove a package's own file, or one in the user site, but sync would not.
        by_hand = (is_owned and context.fixes.may_change(path)) or os.path.dirname(path) == facts.interpreter.user_site
        yield STARTUP_HOOK_BROKEN.finding(
            subject=os.path.basename(path),
            message=f"{path} fails each time that Python starts.",
            fix=Fix.run("rm", path) if by_hand else context.fixes.delete(path),
            file=path,
            evidence=last_lines(facts.interpreter.complaints, 3),
            clues=Clues(follows=named(path), strays=(path,) if is_stray else ()),
        )
