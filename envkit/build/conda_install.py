"""Linking checked archives into a prefix, through py-rattler."""

import asyncio
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from rattler import IndexJson, PackageRecord, PrefixRecord, RepoDataRecord, install

from envkit import process
from envkit.build.downloads import site_url
from envkit.errors import EnvkitError, InputError
from envkit.files import list_folder, write_atomically
from envkit.installed.activation import activate
from envkit.installed.conda_records import read_conda_records
from envkit.installed.model import Package
from envkit.installed.target import Target
from envkit.locks.model import Pin
from envkit.redact import without_credentials

_SCRIPT_TIMEOUT = 900


def link_archives(target: Target, archives: Sequence[tuple[Pin, Path]]) -> None:
    """Add packages. Whatever they replace must have been removed."""
    meta = target.prefix / "conda-meta"
    meta.mkdir(parents=True, exist_ok=True)
    (meta / "history").touch()
    # Unpacked afresh and then dropped: a file shared with a cache would carry its damage to the next install.
    unpacked = target.state_folder / "unpacked"
    shutil.rmtree(unpacked, ignore_errors=True)
    try:
        kept = [
            PrefixRecord.from_path(Path(r.record)) for r in read_conda_records(target.prefix) if isinstance(r, Package)
        ]
        records = [_record(pin, path) for pin, path in archives]
        asyncio.run(
            install(
                [*kept, *records],
                target.prefix,
                cache_dir=unpacked,
                installed_packages=kept,
                execute_link_scripts=False,
                show_progress=False,
            )
        )
    except EnvkitError:
        raise
    except Exception as error:  # rattler's errors share no base class.
        raise EnvkitError(f"cannot install conda's packages: {error}") from None
    finally:
        shutil.rmtree(unpacked, ignore_errors=True)
    for pin, _ in archives:
        _restore_url(meta / f"{pin.name}-{pin.version}-{pin.build}.json", pin)
    _run_link_scripts(target, [pin for pin, _ in archives])


def _record(pin: Pin, path: Path) -> RepoDataRecord:
    index = IndexJson.from_package_archive(path)
    if (index.name.normalized, str(index.build)) != (pin.name, pin.build):
        raise InputError(pin.file, f"{path.name} holds another package: {index.name.source}", pin.line)
    # A channel corrects its packages' requirements after the fact, and the lock has those corrections.
    depends = list(index.depends if pin.depends is None else pin.depends)
    needs_python = any(spec.split()[0] == "python" for spec in index.depends)
    package = PackageRecord(
        pin.name,
        str(pin.version),
        index.build,
        index.build_number,
        index.subdir or "noarch",
        noarch=("python" if needs_python else "generic") if index.subdir == "noarch" else None,
        depends=depends,
        md5=bytes.fromhex(pin.digest("md5")),
        sha256=bytes.fromhex(pin.digest("sha256")),
        size=path.stat().st_size,
        license=index.license,
        timestamp=index.timestamp,
    )
    return RepoDataRecord(package, path.name, path.as_uri(), without_credentials(site_url(pin)).rsplit("/", 2)[0])


def _restore_url(record: Path, pin: Pin) -> None:
    """rattler was given the downloaded file. conda must see where it came from."""
    fields = json.loads(record.read_bytes())
    write_atomically(record, json.dumps({**fields, "url": without_credentials(site_url(pin))}, indent=1))


def _run_link_scripts(target: Target, pins: Sequence[Pin]) -> None:
    present = set(list_folder(target.prefix / "bin"))
    for pin in pins:
        if (script := f".{pin.name}-post-link.sh") in present:
            variables = activate(target).variables
            variables |= {"PREFIX": str(target.prefix), "PKG_NAME": pin.name, "PKG_VERSION": str(pin.version)}
            outcome = process.run(["bash", target.prefix / "bin" / script], timeout=_SCRIPT_TIMEOUT, env=variables)
            if not outcome.ok:
                raise EnvkitError("\n".join([f"the post-link script of {pin.name} {outcome.ending}:", *outcome.tail()]))
    (target.prefix / ".messages.txt").unlink(missing_ok=True)
