"""Keeping secrets out of everything that envkit prints or stores."""

import os
import re
from collections.abc import Mapping

HIDDEN = "***"
SECRET_NAME = re.compile(
    r"TOKEN(?!IZER)|SECRET|PASSW|PASSPHRASE|CREDENTIAL|AUTH(?!OR_|ORITY|_SOCK)|COOKIE|JWT|SIGNATURE"
    r"|(^|_)(API|ACCESS|PRIVATE|LICENSE)?KEY(_|$)|(^|_)(PAT|PASS)$",
    re.IGNORECASE,
)
# ${NAME} is how a lock refers to a secret without holding it, so it stays.
_REFERENCE = r"\$\{?\w+\}?"
_USERINFO = re.compile(r"(?<=://)([^/\s]*)@")
_HARMLESS_USERINFO = re.compile(rf"git|(?:[\w.-]+:|{_REFERENCE}:)?{_REFERENCE}")
_CHANNEL_TOKEN = re.compile(r"(://[^/\s]+(?:/conda|/repo)?)/t/(?!\$)[^/\s]+(?=/)")
_QUERY = re.compile(r"(://[^\s?#]*)\?[^\s#'\"]*=[^\s#'\"]*")
_KNOWN_TOKEN = re.compile(r"\b(?:hf_|gh[pousr]_|github_pat_|glpat-|pypi-Ag|AKIA)[\w-]{16,}")
_SHORTEST_SECRET = 8


def _strip_urls(text: str, mark: str) -> str:
    if "://" not in text:
        return text
    text = _USERINFO.sub(lambda m: m[0] if _HARMLESS_USERINFO.fullmatch(m[1]) else mark and f"{mark}@", text)
    text = _CHANNEL_TOKEN.sub(r"\1" + (mark and f"/t/{mark}"), text)
    return _QUERY.sub(r"\1" + (mark and f"?{mark}"), text)


def without_credentials(text: str) -> str:
    """For locks: the URLs still work wherever the client has its own credentials."""
    return _strip_urls(text, "")


class Redactor:
    """For reports: hides URL credentials, well-known tokens and the values of secret variables."""

    def __init__(self, variables: Mapping[str, str] = os.environ) -> None:
        secrets = {
            value
            for name, value in variables.items()
            if len(value) >= _SHORTEST_SECRET and SECRET_NAME.search(name) and not os.path.exists(value)
        }
        self._secrets = sorted(secrets, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        return _KNOWN_TOKEN.sub(HIDDEN, _strip_urls(text, HIDDEN))
