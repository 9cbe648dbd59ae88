"""The hashes of a release's files, from the package index. An installed package does not keep them."""

import base64
import http.client
import re
import urllib.error
import urllib.request
from collections.abc import Sequence
from urllib.parse import unquote, urlsplit

from packaging.utils import parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from envkit.build.downloads import adopt_site_settings
from envkit.build.pip_settings import default_index, pip_settings, remote_extra_indexes
from envkit.errors import EnvkitError
from envkit.locks.model import Pin
from envkit.parallel import overlapped
from envkit.redact import without_credentials

_TIMEOUT = 15
_LARGEST_PAGE = 64 * 2**20
_LINK = re.compile(r"([^/\"'#<>]+)#sha256=([0-9a-f]{64})")


def released_hashes(pins: Sequence[Pin]) -> list[tuple[str, ...]]:
    """For each pin; empty where no index has its version."""
    adopt_site_settings()
    settings = pip_settings()
    indexes = [*filter(None, [settings.get("index-url") or default_index()]), *remote_extra_indexes(settings)]

    def look_up(pin: Pin) -> tuple[str, ...]:
        links = [link for index in indexes for link in _LINK.findall(_page(index, pin.key[1]))]
        return tuple(sorted({f"sha256:{digest}" for name, digest in links if _is_of(unquote(name), pin.version)}))

    return overlapped(look_up, pins)


def _page(index: str, name: str) -> str:
    request = urllib.request.Request(
        f"{without_credentials(index).rstrip('/')}/{name}/", headers={"Accept": "text/html"}
    )
    if (parts := urlsplit(index)).username:
        login = unquote(f"{parts.username}:{parts.password or ''}").encode()
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(login).decode()}")
    try:
        with urllib.request.urlopen(request, timeout=_TIMEOUT) as answer:
            return str(answer.read(_LARGEST_PAGE).decode(errors="replace"))
    except (OSError, http.client.HTTPException) as error:
        if isinstance(error, urllib.error.HTTPError) and error.code in (403, 404):
            return ""
        raise EnvkitError(f"the package index does not answer ({error})") from None


def _is_of(file: str, version: str | None) -> bool:
    try:
        parsed = parse_wheel_filename(file) if file.endswith(".whl") else parse_sdist_filename(file)
        return parsed[1] == Version(version or "")
    except ValueError:
        return False
