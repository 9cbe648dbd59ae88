"""Recognising a file by its content, and handing it to its reader."""

import re
from dataclasses import replace
from pathlib import Path

from envkit.errors import InputError
from envkit.files import display_name, read_text
from envkit.locks.model import Lock, Source
from envkit.names import host_subdir
from envkit.yamlfile import load_yaml


def _has(pattern: str, text: str) -> bool:
    return re.search(pattern, text, re.MULTILINE | re.IGNORECASE) is not None


def read_lock(path: Path, subdir: str | None = None) -> Lock:
    source = Source(name=display_name(path), text=read_text(path), folder=path.parent, subdir=subdir or host_subdir())
    kind, lock = _read(source)
    if lock.remarks and not lock.pins:
        first = lock.remarks[0]
        raise InputError(source.name, f"is no lock or listing that envkit knows. {first.message}", first.line)
    return lock if lock.sources else replace(lock, sources=(f"{source.name} ({kind})",))


def _read(source: Source) -> tuple[str, Lock]:
    from envkit.locks import conda_lock, environment_yml, explicit, requirements

    if _has(r"^[ \t]*@EXPLICIT[ \t]*$", source.text):
        return "explicit conda list", explicit.read_explicit(source)
    if _has(r"^[ \t]*(dependencies|package|channels)[ \t]*:", source.text):
        document = load_yaml(source.text, source.name)
        document = {key.lower(): value for key, value in document.items()} if isinstance(document, dict) else {}
        if "package" in document:
            return "conda-lock", conda_lock.read_conda_lock(document, source)
        if "dependencies" in document:
            return "conda environment", environment_yml.read_environment_yml(document, source)
        raise InputError(source.name, "is YAML, but has no 'dependencies' or 'package' at its top level")
    return "requirements", requirements.read_requirements(source)
