"""conda channels: where this site gets an archive from, and what a channel's repodata says of it."""

import asyncio
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rattler import Client, Config, Gateway, RepoDataRecord, Subdir

from envkit.build.fetch.cache import Cache
from envkit.errors import EnvkitError, InputError
from envkit.locks.conda_spec import pin_from_url
from envkit.locks.model import Pin
from envkit.locks.writing import ALIAS
from envkit.packages.conda_settings import adopt_site_settings, channel_alias, channel_url, conda_setting, default_alias
from envkit.packages.platforms import Platform

REPODATA = "repodata"
_REPODATA_TIMEOUT = 3600


class ChannelError(EnvkitError):
    def __init__(self, channels: Sequence[str], cause: Exception) -> None:
        super().__init__(f"cannot read the channels {', '.join(channels)}: {cause}")


def open_gateway(cache: Cache) -> Gateway:
    """Return rattler's reader of repodata."""
    adopt_site_settings()
    client = Client.from_config(Config.from_toml('tls-root-certs = "system"'), timeout=_REPODATA_TIMEOUT)
    return Gateway(cache_dir=cache.writable(REPODATA), client=client)


def channel_urls(channels: Sequence[str]) -> list[str]:
    """Return the channels' URLs. `defaults` is several channels, which conda's settings name."""
    # Without that setting, the copies under the channel alias stand in for them.
    defaults = conda_setting("default_channels") or ["main", "r"]
    return [channel_url(str(name)) for given in channels for name in (defaults if given == "defaults" else [given])]


def query_records(
    gateway: Gateway, channels: Sequence[str], specs: Sequence[str], platform: Platform
) -> list[RepoDataRecord]:
    """Return the records that match. Within a channel, the oldest comes first."""
    try:
        query = gateway.query(channel_urls(channels), [Subdir(str(platform)), "noarch"], specs, recursive=False)
        answers = asyncio.run(query)
    except Exception as error:  # rattler's errors share no base class.
        raise ChannelError(channels, error) from None
    return [record for answer in answers for record in sorted(answer, key=lambda r: (r.version, r.build_number))]


def pin_of_record(record: RepoDataRecord) -> Pin:
    digests = {"md5": record.md5, "sha256": record.sha256}
    hashes = tuple(f"{kind}:{value.hex()}" for kind, value in digests.items() if value)
    return replace(pin_from_url(record.url), hashes=hashes, depends=tuple(record.depends))


def search_channels(channels: Sequence[str], specs: Sequence[str], cache: Cache) -> list[Pin]:
    """Return this platform's packages that match. Within a channel, the oldest comes first."""
    return [pin_of_record(record) for record in query_records(open_gateway(cache), channels, specs, Platform.host())]


def site_url(pin: Pin) -> str:
    """Return the URL of the pin's archive on this site's mirror."""
    url = re.sub(r"^\$CONDA_CHANNEL_ALIAS\b", ALIAS, pin.url).replace(default_alias(), ALIAS, 1)
    if url.startswith(f"{ALIAS}/{pin.channel}/"):
        url = url.replace(f"{ALIAS}/{pin.channel}", channel_url(pin.channel), 1)
    url = os.path.expandvars(url.replace(ALIAS, channel_alias(), 1))
    if unset := re.search(r"\$\{?(\w+)", url):
        raise InputError(pin.file, f"the URL of {pin.name} needs the variable {unset[1]}, which is not set", pin.line)
    return url if "://" in url else Path(url).absolute().as_uri()


def find_urls(pins: Sequence[Pin], channels: Sequence[str], cache: Cache) -> list[Pin]:
    """Look up exact pins that have no URL, as those of an exported environment.yml."""
    names = list(dict.fromkeys([*channels, *(pin.channel for pin in pins if pin.channel)])) or ["conda-forge"]
    # `defaults` is several channels on another host, which only conda's own settings name.
    mirrors = conda_setting("default_channels") or []
    channels = [name for given in names for name in (mirrors if given == "defaults" else [given])]
    offered = search_channels(channels, [_exact_spec(pin) for pin in pins], cache)
    found = []
    for pin in pins:
        same = [other for other in offered if (other.name, other.build) == (pin.name, pin.build)]
        if not (match := next((other for other in same if pin.channel in ("", other.channel)), None)):
            hint = ". For `defaults`, set default_channels in .condarc" if "defaults" in names and not mirrors else ""
            cause = f"{pin.name} {pin.version} {pin.build} is in none of the channels {', '.join(names)}{hint}"
            raise InputError(pin.file, cause, pin.line)
        found.append(replace(match, file=pin.file, line=pin.line))
    return found


def patched_requirements(pins: Sequence[Pin], cache: Cache) -> dict[str, tuple[str, ...]]:
    """Return, by package name, the requirements that the archive's own channel lists for it today."""
    channels = list(dict.fromkeys(site_url(pin).rsplit("/", 2)[0] for pin in pins))
    offered = search_channels(channels, [_exact_spec(pin) for pin in pins], cache)
    return {
        pin.name: other.depends or ()
        for pin in pins
        for other in offered
        if not set(pin.hashes).isdisjoint(other.hashes)
    }


def _exact_spec(pin: Pin) -> str:
    return f"{pin.name} =={pin.version} {pin.build}"
