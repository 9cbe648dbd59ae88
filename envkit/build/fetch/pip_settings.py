"""What pip is configured to do at this site, asked of pip itself."""

import re
import sys
from collections.abc import Mapping

from envkit import process, python_settings

_TIMEOUT = 60


def pip_settings() -> dict[str, str]:
    outcome = _run_pip("config", "list")
    found = re.findall(r"^(global|install|:env:)\.([\w-]+)='(.*)'$", outcome.output, re.MULTILINE)
    rank = ["global", "install", ":env:"].index
    return {key: value.replace("\\n", " ") for _, key, value in sorted(found, key=lambda item: rank(item[0]))}


def remote_extra_indexes(settings: Mapping[str, str]) -> list[str]:
    return [url for url in settings.get("extra-index-url", "").split() if not url.startswith(("file:", "/"))]


def default_index() -> str | None:
    outcome = _run_pip("--isolated", "index", "--help")
    default = re.search(r"\(default(https?://[^)]+)\)", "".join(outcome.output.split()))
    return default[1] if default else None


def _run_pip(*arguments: str) -> process.Outcome:
    return process.run([sys.executable, "-I", "-m", "pip", *arguments], timeout=_TIMEOUT, env=python_settings.hidden())
