"""The input of a lock format: a file's text, parsed on demand, and the part of the file that the user wants."""

import json
import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Any

import tomli

from envkit.errors import InputError
from envkit.locks.model import Choice
from envkit.packages.platforms import Platform
from envkit.yamlfile import load_yaml


class Syntax(Enum):
    """What a file's text looks like, before anything is parsed."""

    JSON = auto()
    TOML = auto()
    YAML = auto()
    INI = auto()
    # Text that is in none of those, such as a table or a requirements file.
    LINES = auto()


@dataclass(frozen=True, kw_only=True)
class LockFile:
    """Several formats share one syntax. The text is therefore parsed here, once, for all of them."""

    # The name that messages show.
    name: str
    text: str
    # Relative paths in the file start from this folder.
    folder: Path
    # One lock may cover several platforms, Python versions and environments. These fields select among them.
    platform: Platform
    python: str
    choice: Choice
    # The file is to be solved. What a comparison may pass over is then a mistake.
    is_spec: bool = False

    def has_line(self, pattern: str) -> bool:
        """Tell whether some line starts with the regular expression. Indentation and letter case are ignored."""
        return re.search(rf"\n[ \t]*(?:{pattern})", "\n" + self.text, re.MULTILINE | re.IGNORECASE) is not None

    @cached_property
    def syntax(self) -> Syntax:
        """The syntax, guessed from typical keys. Parsing cannot decide it: almost any text is valid YAML."""
        if re.match(r'\s*(\{\s*["}]|\[\s*[{\]])', self.text):
            return Syntax.JSON
        if self.has_line(r"\[\[packages?\]\]|lock-version *="):
            return Syntax.TOML
        if self._opens_with_setting:
            if self.has_line(r"\[(metadata|options(\.[\w.]+)?)\]"):
                return Syntax.INI
            if self.has_line(r"\[+ *(project|build-system|dependency-groups|tool|(dev-)?packages) *[\].]"):
                return Syntax.TOML
            if self.has_line(r"\[[\w.:-]+\][ \t]*\n[\w.-]+ *=(?!=)"):
                return Syntax.INI
        if self.has_line(r"(dependencies|packages?|channels|environments|<<)[ \t]*:"):
            return Syntax.YAML
        return Syntax.LINES

    @property
    def _opens_with_setting(self) -> bool:
        """Whether the first line that is not a comment is a [section] or a key = value, and not some report's text."""
        first = re.search(r"^[ \t]*([^\s#;].*)", self.text, re.MULTILINE)
        return bool(first and re.match(r"\[[^\]]*\]+[ \t]*(#|$)|[\w.\"$-]+ *=(?!=)", first[1]))

    @cached_property
    def json_document(self) -> Any:
        """The parsed JSON, or None if the file has another syntax."""
        if self.syntax is not Syntax.JSON:
            return None
        try:
            return json.loads(self.text)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply")
            raise InputError(self.name, f"is not valid JSON: {cause}", getattr(error, "lineno", None)) from None

    @cached_property
    def toml_table(self) -> dict[str, Any]:
        """The top-level TOML table. It is empty if the file has another syntax."""
        return load_toml(self.text, self.name) if self.syntax is Syntax.TOML else {}

    @cached_property
    def yaml_mapping(self) -> dict[str, Any]:
        """The top-level YAML mapping, with its keys in lower case. It is empty unless the file is YAML or JSON."""
        document = load_yaml(self.text, self.name) if self.syntax in (Syntax.YAML, Syntax.JSON) else None
        return {key.lower(): value for key, value in document.items()} if isinstance(document, dict) else {}


def load_toml(text: str, name: object) -> dict[str, Any]:
    """Parse TOML. An error is raised as an `InputError` about the file `name`."""
    try:
        return tomli.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(name, f"is not valid TOML: {error}") from None
