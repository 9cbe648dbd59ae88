"""conda archives: found through the site's mirror, downloaded once, and checked against every hash."""

import asyncio
import hashlib
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from rattler import Client, Config, Gateway, RepoDataRecord, Subdir
from rattler.package_streaming import download_to_path

from envkit.conda_settings import channel_alias, channel_url, conda_setting, default_alias
from envkit.errors import EnvkitError, InputError
from envkit.locks.conda_spec import dependency_name, pin_from_url
from envkit.locks.model import Pin
from envkit.locks.pip_spec import local_path
from envkit.locks.writing import ALIAS, digest, portable_url

_PARALLEL_DOWNLOADS = 6
_DOWNLOAD_TIMEOUT = 3600
_ATTEMPTS = 3


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("ENVKIT_CACHE_DIR") or f"{base}/envkit").absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(folder, f"cannot hold downloads: {error.strerror}. Set ENVKIT_CACHE_DIR") from None
    return folder


def adopt_site_settings() -> None:
    """Hand conda's certificates and proxies to the clients that only read variables."""
    bundles = [
        os.environ.get(name) for name in ("CONDA_SSL_VERIFY", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT")
    ]
    for bundle in [bundles[0], conda_setting("ssl_verify"), *bundles[1:]]:
        if isinstance(bundle, str) and os.path.isfile(os.path.expanduser(bundle)):
            os.environ.setdefault("SSL_CERT_FILE", os.path.expanduser(bundle))
    proxies = conda_setting("proxy_servers")
    for scheme in ("http", "https"):
        if isinstance(proxies, dict) and isinstance(proxies.get(scheme), str):
            os.environ.setdefault(f"{scheme}_proxy", proxies[scheme])


def _client() -> Client:
    adopt_site_settings()
    return Client.from_config(Config.from_toml('tls-root-certs = "system"'), timeout=_DOWNLOAD_TIMEOUT)


def search_channels(channels: Sequence[str], specs: Sequence[str]) -> list[RepoDataRecord]:
    gateway = Gateway(cache_dir=cache_folder() / "repodata", client=_client())
    try:
        query = gateway.query([*map(channel_url, channels)], [Subdir.current(), "noarch"], specs, recursive=False)
        return [record for answer in asyncio.run(query) for record in answer]
    except Exception as error:  # rattler's errors share no base class.
        raise EnvkitError(f"cannot read the channels {', '.join(channels)}: {error}") from None


def site_url(pin: Pin) -> str:
    """Where this site gets the archive from."""
    url = re.sub(r"^\$CONDA_CHANNEL_ALIAS\b", ALIAS, pin.url).replace(default_alias(), ALIAS, 1)
    if url.startswith(f"{ALIAS}/{pin.channel}/"):
        url = url.replace(f"{ALIAS}/{pin.channel}", channel_url(pin.channel), 1)
    url = os.path.expandvars(url.replace(ALIAS, channel_alias(), 1))
    if unset := re.search(r"\$\{?(\w+)", url):
        raise InputError(pin.file, f"the URL of {pin.name} needs the variable {unset[1]}, which is not set", pin.line)
    return url if "://" in url else Path(url).absolute().as_uri()


def pin_of_record(record: RepoDataRecord) -> Pin:
    hashes = [f"{kind}:{value.hex()}" for kind, value in (("md5", record.md5), ("sha256", record.sha256)) if value]
    return replace(pin_from_url(record.url), hashes=tuple(hashes), depends=tuple(record.depends))


def find_urls(pins: Sequence[Pin], channels: Sequence[str]) -> list[Pin]:
    """Look up exact pins that have no URL, as those of an exported environment.yml."""
    wanted = [pin for pin in pins if not pin.url]
    if not wanted:
        return list(pins)
    names = list(dict.fromkeys([*channels, *(pin.channel for pin in wanted if pin.channel)])) or ["conda-forge"]
    # `defaults` is several channels on another host, which only conda's own settings name.
    mirrors = conda_setting("default_channels") or []
    channels = [name for given in names for name in (mirrors if given == "defaults" else [given])]
    specs = [f"{pin.name} =={pin.version} {pin.build}" for pin in wanted]
    offered = [pin_of_record(record) for record in search_channels(channels, specs)]
    found = {pin.name: pin for pin in pins if pin.url}
    for pin in wanted:
        same = [other for other in offered if (other.name, other.build) == (pin.name, pin.build)]
        if not (match := next((other for other in same if pin.channel in ("", other.channel)), None)):
            hint = ". For `defaults`, set default_channels in .condarc" if "defaults" in names and not mirrors else ""
            cause = f"{pin.name} {pin.version} {pin.build} is in none of the channels {', '.join(names)}{hint}"
            raise InputError(pin.file, cause, pin.line)
        found[pin.name] = replace(match, file=pin.file, line=pin.line)
    for pin in wanted:
        for name in map(dependency_name, found[pin.name].depends or ()):
            if name not in found and not name.startswith("__"):
                raise InputError(pin.file, f"is not a whole lock: {pin.name} needs {name}. Run envkit lock", pin.line)
    return list(found.values())


def fetch_archives(pins: Sequence[Pin], progress: Callable[[str], None]) -> list[tuple[Pin, Path]]:
    """Each archive, with its pin now holding both of its hashes."""

    async def fetch_all() -> list[tuple[Pin, Path]]:
        client, slots = _client(), asyncio.Semaphore(_PARALLEL_DOWNLOADS)

        async def fetch(number: int, pin: Pin) -> tuple[Pin, Path]:
            async with slots:
                return await _fetch(client, pin, lambda name: progress(f"  [{number}/{len(pins)}] {name}"))

        return await asyncio.gather(*(fetch(number, pin) for number, pin in enumerate(pins, 1)))

    return asyncio.run(fetch_all())


async def _fetch(client: Client, pin: Pin, announce: Callable[[str], None]) -> tuple[Pin, Path]:
    url = site_url(pin)
    name = os.path.basename(unquote(url.partition("?")[0]))
    path = local_path(url) or cache_folder() / "archives" / digest([portable_url(pin)])[:16] / name
    hashes = await asyncio.to_thread(_hashes, path) if path.exists() or local_path(url) else ()
    if not local_path(url) and not (hashes and set(pin.hashes) <= set(hashes)):
        announce(name)
        await _download(client, url, path)
        hashes = await asyncio.to_thread(_hashes, path)
    for expected in pin.hashes:
        if expected not in hashes:
            got = next((value for value in hashes if value[:3] == expected[:3]), "another kind of hash")
            raise InputError(pin.file, f"wrong hash for {name}: the lock has {expected}, the file {got}", pin.line)
    return replace(pin, hashes=hashes), path


async def _download(client: Client, url: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.getpid()}.partial")
    try:
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                await download_to_path(client, url, partial)
                break
            except Exception as error:  # rattler's errors share no base class.
                if not attempts_left:
                    raise EnvkitError(f"cannot download {url} to {path.parent}: {error}") from None
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _hashes(path: Path) -> tuple[str, ...]:
    md5, sha256 = hashlib.md5(usedforsecurity=False), hashlib.sha256()
    with open(path, "rb") as stream:
        while block := stream.read(2**20):
            md5.update(block)
            sha256.update(block)
    return f"md5:{md5.hexdigest()}", f"sha256:{sha256.hexdigest()}"
