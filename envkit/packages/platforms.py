"""Conda's platforms, which conda calls subdirs."""

import platform
import re
from dataclasses import dataclass

_SUBDIR_IN_URL = re.compile(r"/((?:linux|osx|win)-\w+)/[^/]+$")


@dataclass(frozen=True)
class Platform:
    """An operating system and a processor, in conda's spelling. `str()` gives the subdir, such as "linux-64"."""

    system: str
    # Conda writes "64" for x86-64.
    machine: str

    @classmethod
    def parse(cls, subdir: str) -> "Platform":
        """Return the platform of a subdir. Any text is accepted, because a lock may list platforms that are new."""
        system, _, machine = subdir.partition("-")
        return cls(system, machine)

    @classmethod
    def host(cls) -> "Platform":
        """Return the platform of this machine."""
        system, machine = platform.system().lower(), platform.machine()
        return cls("osx" if system == "darwin" else system, "64" if machine == "x86_64" else machine)

    @classmethod
    def of_url(cls, url: str) -> "Platform | None":
        """Return the platform in a conda package's URL. Return None for a noarch package, or if the URL has none."""
        match = _SUBDIR_IN_URL.search(url)
        return cls.parse(match[1]) if match else None

    @property
    def architecture(self) -> str:
        """The processor as `uname -m` and wheel tags spell it, such as "x86_64"."""
        return "x86_64" if self.machine == "64" else self.machine

    @property
    def marker_variables(self) -> dict[str, str]:
        """The values by which a requirement's marker tells this platform from others."""
        system = {"osx": "Darwin", "win": "Windows"}.get(self.system, "Linux")
        return {
            "sys_platform": "win32" if self.system == "win" else system.lower(),
            "platform_system": system,
            "platform_machine": "AMD64" if str(self) == "win-64" else self.architecture,
        }

    def __str__(self) -> str:
        return f"{self.system}-{self.machine}" if self.machine else self.system
