"""Editable installs that no longer fit their source."""

import os
from collections.abc import Iterator

from envkit.checks.discovery import Context, static_rule
from envkit.checks.imports.shadowing import IMPORT_SHADOWED
from envkit.checks.topics import named
from envkit.environment.editables import Editable, find_in_source
from envkit.environment.import_path import ModuleFinder
from envkit.files import is_inside
from envkit.locks.pip_spec import local_path
from envkit.rules import Clues, Family, Finding, Fix, Rule
from envkit.wording import first_few

EDITABLE_SOURCE_MISSING = Rule(
    id="editable-source-missing",
    family=Family.IMPORTS,
    meaning="An editable install points to a folder that no longer exists.",
    harm="pip lists the package, but Python cannot import it.",
    remedy="Reinstall it from the folder where the code is now.",
)
EDITABLE_OUTDATED = Rule(
    id="editable-outdated",
    family=Family.IMPORTS,
    meaning="An editable install no longer leads to its modules: they were moved, or its `.pth` file lost its line.",
    harm="pip lists the package, but Python cannot import it.",
    remedy="Run `pip install -e` on its folder again.",
)


@static_rule(order=40)
def check_editable_sources(context: Context) -> Iterator[Finding]:
    if not context.facts.has_python:
        return
    fixes = context.fixes
    for package in context.facts.inventory.visible_distributions:
        if package.editable and (source := local_path(package.url)) and not os.path.isdir(source):
            uninstall = fixes.pip("uninstall", "--yes", package.name)
            reinstall = Fix.say("if the project was moved, install it again from there with pip install -e")
            yield EDITABLE_SOURCE_MISSING.finding(
                subject=package.name,
                message=f"{package.name}{package.layer_note} is an editable install of {source}, which does not exist.",
                fix=fixes.remove(package) if package.inherited else uninstall.otherwise(reinstall),
                clues=Clues(explains=named(*package.topics)),
            )


@static_rule(order=45)
def check_editable_modules(context: Context) -> Iterator[Finding]:
    if not context.facts.has_python:
        return
    for editable in context.facts.editables:
        if finding := _lost_modules(editable, context) or _shadowed_module(editable, context):
            yield finding


def _lost_modules(editable: Editable, context: Context) -> Finding | None:
    package = editable.package
    lost = [name for name, place in editable.modules.items() if not place]
    # A project may have dropped a minor module on purpose, and it then works as before.
    if not lost or (len(lost) < len(editable.modules) and package.key.name.replace("-", "_") not in lost):
        return None
    message = f"{package.label} is an editable install of {editable.source}, but does not lead to {first_few(lost)}."
    if place := find_in_source(editable.source, lost[0]):
        message += f" The code is in {place}."
    return EDITABLE_OUTDATED.finding(
        subject=package.name,
        message=message,
        fix=context.fixes.reinstall(package),
        file=package.record,
        clues=Clues(explains=named(*package.topics), follows=named(*package.topics), damaged=(package.key,)),
    )


def _shadowed_module(editable: Editable, context: Context) -> Finding | None:
    """Python asks setuptools' import hook last, so a copy anywhere on the import path wins, even in a lower layer."""
    package, finder = editable.package, ModuleFinder(context.facts.inventory.python)
    for name, place in editable.modules.items():
        found = finder.find(name.split("."), context.facts.interpreter.path) if place else None
        if not place or not found or is_inside(os.path.realpath(found.path), os.path.realpath(place)):
            continue
        if is_inside(found.path, place):
            continue  # setuptools' strict mode makes a tree of links, whose targets are elsewhere.
        copy = found.path.removesuffix("/__init__.py")
        if found.entry in context.facts.inventory.all_site_folders and not context.fixes.may_change(copy):
            options = ("--no-deps", "--config-settings", "editable_mode=compat")
            fix = context.fixes.pip("install", *options, "-e", editable.source)
        else:
            fix = Fix.say(f"remove {copy}, or take {found.entry} off the import path")
        return IMPORT_SHADOWED.finding(
            subject=package.name,
            message=f"Python imports {name} from {found.path}, not from the editable install in {place}.",
            fix=fix,
            file=found.path,
            clues=Clues(explains=named(*package.topics)),
        )
    return None
