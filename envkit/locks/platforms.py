"""Detecting a lock or listing that was made for another platform."""

import re
from collections.abc import Collection, Iterable, Sequence

from envkit.errors import InputError
from envkit.locks.lock_file import LockFile
from envkit.locks.model import Pin
from envkit.packages.platforms import Platform
from envkit.rules import Family, Finding, Rule

LOCK_OTHER_PLATFORM = Rule(
    id="lock-other-platform",
    family=Family.LOCKS,
    severity="warning",
    meaning="The listing names a package that exists only on Windows or macOS.",
    harm="Some of its packages cannot be installed on Linux, and packages that only Linux needs are reported as extra.",
    remedy="Ask for a listing from a Linux machine.",
)

# Conda packages that show which platform a listing came from.
_CONDA_PACKAGES_OF = {
    "Windows": {"vc", "ucrt", "vs2015_runtime", "vc14_runtime", "win_inet_pton", "m2w64-gcc-libs"},
    "macOS": {"appnope", "libcxx", "pyobjc-core"},
    "linux-64": {"ld_impl_linux-64"},
    "linux-aarch64": {"ld_impl_linux-aarch64"},
    "linux-ppc64le": {"ld_impl_linux-ppc64le"},
}
_LINUX_RUNTIME_PACKAGES = {"libgcc", "libgcc-ng", "_libgcc_mutex"}
_SYSTEM_OF_PYPI_PACKAGE = {"pywin32": "Windows", "pywinpty": "Windows", "pyreadline3": "Windows", "appnope": "macOS"}


def wrong_platform(source: LockFile, platforms: Iterable[Platform | str]) -> InputError:
    """Return the error for a file that was made only for these other platforms."""
    made_for = ", ".join(sorted(map(str, platforms))) or "no platform"
    return InputError(source.name, f"has nothing for this platform, {source.platform}; it is for {made_for}")


def refuse_other_platform(source: LockFile, pins: Sequence[Pin], prefix: str = "") -> None:
    """Raise an error if the conda packages, or the `prefix:` of an export, show that the file is for another platform.

    Most exports do not state their platform.
    """
    names = {pin.name for pin in pins if pin.manager == "conda" and pin.spec}
    platforms = [platform for platform, packages in _CONDA_PACKAGES_OF.items() if names & packages]
    is_export = len(pins) > 1 and all(pin.is_exact for pin in pins)
    # libcxx also exists for Linux. It indicates macOS only in a full listing that lacks the Linux runtime.
    is_full_listing = is_export or len(names) > 15
    if names & _LINUX_RUNTIME_PACKAGES or not is_full_listing:
        platforms = [platform for platform in platforms if platform != "macOS"]
    if is_export and not platforms and re.match(r"[A-Za-z]:\\", prefix):
        platforms = ["Windows"]
    if platforms and str(source.platform) not in platforms:
        raise wrong_platform(source, platforms)


def refuse_foreign_wheels(source: LockFile, wheel_names: Collection[str]) -> None:
    """Raise an error if some of the wheels are compiled, and none of those is for this platform."""
    tags = {name.removesuffix(".whl").rpartition("-")[2] for name in wheel_names} - {"any"}
    if tags and not any("linux" in tag and tag.endswith(source.platform.architecture) for tag in tags):
        raise wrong_platform(source, sorted(tags)[:3])


def other_system_warnings(source: LockFile, pins: Sequence[Pin]) -> list[Finding]:
    """Return a warning if the PyPI packages come from Windows or macOS.

    This is not an error, because most PyPI versions mean the same on every system and can still be compared.
    """
    for pin in pins:
        system = _SYSTEM_OF_PYPI_PACKAGE.get(pin.key.name)
        if system and pin.manager == "pip" and not pin.marker and not pin.optional:
            message = f"This file lists {pin.name}, so it was made on {system}. That explains some of the differences."
            return [LOCK_OTHER_PLATFORM.finding(subject=source.name, message=message)]
    return []


def selector_holds(selector: str, platform: Platform) -> bool:
    """Evaluate a selector of an environment.yml, such as `linux64` or `not win`, as conda-lock and micromamba do."""
    true_words = {platform.system, platform.system + platform.machine, str(platform), "unix", platform.architecture}
    if platform.architecture == "x86_64":
        true_words.add("x86")
    known = re.compile(r"(linux|osx|win)-?\w*|unix|x86(_64)?|aarch64|arm64|ppc64le|not|and|or")
    words = re.findall(r"[\w-]+", selector)
    if not all(known.fullmatch(word) for word in words):
        return True  # This is an ordinary comment in brackets, not a selector.

    def holds(term: str) -> bool:
        is_true = term.split()[-1] in true_words
        return not is_true if term.startswith("not ") else is_true

    return any(
        all(holds(term) for term in clause.split(" and ") if term.split()) for clause in " ".join(words).split(" or ")
    )
