"""Small but real packages and environments, for tests that need no torch."""

import base64
import hashlib
import io
import json
import platform
import ssl
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

from envkit.packages.conda_settings import channel_url
from envkit.packages.names import host_subdir
from tests.support import succeed, write

SUBDIR = host_subdir()
SITE = "lib/python3.11/site-packages"


def sha256(data):
    return hashlib.sha256(data if isinstance(data, bytes) else data.encode()).hexdigest()


def record_line(path, text):
    digest = base64.urlsafe_b64encode(bytes.fromhex(sha256(text))).decode().rstrip("=")
    return f"{path},sha256={digest},{len(text)}\n"


def distribution_files(name, version, requires=(), files=None, installer=None):
    module = name.lower().replace("-", "_").replace(".", "_")
    info = f"{module}-{version}.dist-info"
    files = dict(files or {f"{module}/__init__.py": f"__version__ = '{version}'\n"})
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n" + "".join(
        f"Requires-Dist: {spec}\n" for spec in requires
    )
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    if installer:
        files[f"{info}/INSTALLER"] = f"{installer}\n"
    files[f"{info}/RECORD"] = "".join(record_line(*item) for item in files.items()) + f"{info}/RECORD,,\n"
    return info, files


def make_wheel(folder, name, version, requires=(), files=None):
    info, contents = distribution_files(name, version, requires, files)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{info.removesuffix('.dist-info')}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for member, text in contents.items():
            wheel.writestr(member, text)
    return path


def paths_data(files):
    paths = [
        {"_path": path, "path_type": "hardlink", "sha256": sha256(text), "size_in_bytes": len(text)}
        for path, text in files.items()
    ]
    return {"paths": paths, "paths_version": 1}


def make_conda_archive(channel, name, version, files=None, depends=(), build="0"):
    """A package that conda could install. Returns its line for an explicit list."""
    files = files or {f"share/{name}/data.txt": f"{name} {version}\n"}
    index = {"name": name, "version": version, "build": build, "build_number": 0, "depends": list(depends)}
    info = {
        "info/index.json": json.dumps({**index, "subdir": SUBDIR}),
        "info/paths.json": json.dumps(paths_data(files)),
    }
    path = channel / SUBDIR / f"{name}-{version}-{build}.tar.bz2"
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:bz2") as archive:
        for member, text in {**info, **files}.items():
            entry = tarfile.TarInfo(member)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return f"{path.as_uri()}#{sha256(path.read_bytes())}"


def explicit_list(path, *lines):
    return write(path, "\n".join(["@EXPLICIT", *lines, ""]))


_SOLVE_AND_INSTALL = """
import asyncio, os, sys, rattler
prefix, channel, cache, *specs = sys.argv[1:]
async def main():
    gateway = rattler.Gateway(cache_dir=cache + "/repodata")
    records = await rattler.solve([channel], specs, gateway=gateway, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, cache_dir=cache, show_progress=False)
asyncio.run(main())
os._exit(0)  # rattler's threads can crash a Python that is shutting down.
"""


def solve_and_install(prefix, cache, *specs):
    """A real environment from conda-forge, made without envkit's own installer."""
    if not prefix.exists():
        succeed(sys.executable, "-c", _SOLVE_AND_INSTALL, prefix, channel_url("conda-forge"), cache, *specs)
    return prefix


def create_with(tool, prefix, *specs):
    """A real environment from conda-forge, made by the real conda or micromamba."""
    options = ["-qy", "-p", prefix, "--override-channels", "-c", "conda-forge"]
    if tool.name == "micromamba":
        # By default, micromamba trusts only the certificates of its own environment.
        options += ["-r", prefix.with_name("root"), "--ssl-verify", ssl.get_default_verify_paths().cafile]
    succeed(tool, "create", *options, *specs)


def compile_library(path, source, *options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-Wl,--no-as-needed", "-o", path]
    subprocess.run([*command, "-x", "c", "-", "-x", "none", *options], input=source, text=True, check=True, timeout=60)
    return path


def make_venv(prefix, python=sys.executable, pip=False):
    if pip:
        succeed(python, "-m", "venv", prefix)
    elif python == sys.executable:
        venv.create(prefix, symlinks=True)
    else:
        succeed(python, "-m", "venv", "--without-pip", prefix)
    return prefix


class _PipTarget:
    """An environment with a `site` folder."""

    def pip(self, name, version, requires=(), files=None, origin=None):
        """Write a package as pip would have left it, and return its dist-info folder."""
        info, contents = distribution_files(name, version, requires, files, installer="pip")
        for path, text in contents.items():
            write(self.site / path, text)
        if origin:
            write(self.site / info / "direct_url.json", json.dumps(origin))
        return self.site / info


class Venv(_PipTarget):
    """A real venv without pip."""

    def __init__(self, prefix):
        self.prefix = make_venv(prefix)
        self.site = next(prefix.glob("lib/*/site-packages"))


class CopiedPython(_PipTarget):
    """A second installation of the Python that runs the tests: a copy of its program, and links to its library."""

    def __init__(self, prefix):
        library = Path(sysconfig.get_path("stdlib"))
        self.prefix, self.library = prefix, prefix / "lib" / library.name
        self.site, self.python = self.library / "site-packages", prefix / "bin" / library.name
        self.site.mkdir(parents=True)
        write(self.python, Path(sys.executable).read_bytes(), 0o755)
        (prefix / "bin/python").symlink_to(library.name)
        for shared in library.parent.glob("libpython*"):
            (prefix / "lib" / shared.name).symlink_to(shared)
        for entry in library.iterdir():
            if entry.name not in ("site-packages", "sitecustomize.py", "EXTERNALLY-MANAGED"):
                (self.library / entry.name).symlink_to(entry)

    def venv(self, prefix, *, inherits=True):
        """Return a venv of this Python. With `inherits`, it is made as by --system-site-packages."""
        made = Venv(prefix)
        for link in prefix.glob("bin/python*"):
            link.unlink()
            link.symlink_to(self.python)
        settings = {"home": self.python.parent, "include-system-site-packages": str(inherits).lower()}
        settings["version"] = platform.python_version()
        write(prefix / "pyvenv.cfg", "".join(f"{key} = {value}\n" for key, value in settings.items()))
        return made


class Records(_PipTarget):
    """An environment made of records and files alone, as conda and pip would have left them."""

    def __init__(self, prefix, python="3.11.7"):
        self.prefix = prefix
        self.site = prefix / SITE
        self.site.mkdir(parents=True)
        self.conda("python", python, "h1_0_cpython")

    def conda(self, name, version, build="h1_0", channel="conda-forge", provides=None, files=None, **fields):
        files = dict(files or {f"share/{name}.txt": name})
        if provides:
            listed = distribution_files(provides, version, installer="conda")[1]
            files |= {f"{SITE}/{path}": text for path, text in listed.items()}
        for path, text in files.items():
            write(self.prefix / path, text)
        record = {
            "name": name,
            "version": version,
            "build": build,
            "channel": f"https://conda.example/{channel}/{SUBDIR}",
            "url": conda_url(name, version, build, channel),
            "md5": "1" * 32,
            "sha256": "a" * 64,
            "files": list(files),
            "paths_data": paths_data(files),
            **fields,
        }
        return write(self.prefix / f"conda-meta/{name}-{version}-{build}.json", json.dumps(record))


def conda_url(name, version, build="h1_0", channel="conda-forge", subdir=SUBDIR, host="conda.example"):
    return f"https://{host}/{channel}/{subdir}/{name}-{version}-{build}.conda"


def conda_lock_text(*rows):
    """Each row is (name, version) and, optionally, a mapping of fields to change."""
    packages = [
        {
            "name": name,
            "version": version,
            "manager": "conda",
            "platform": SUBDIR,
            "dependencies": {},
            "url": conda_url(name, version, "h1_0_cpython" if name == "python" else "h1_0"),
            "hash": {"md5": "1" * 32, "sha256": "a" * 64},
            "category": "main",
            **(changes[0] if changes else {}),
        }
        for name, version, *changes in rows
    ]
    rows_text = "".join(f"- {json.dumps(package)}\n" for package in packages)
    return f"version: 1\nmetadata:\n  channels: [conda-forge]\npackage:\n{rows_text}"
