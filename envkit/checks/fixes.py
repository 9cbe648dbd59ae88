"""Commands that mend a package, ready to paste."""

import shlex
from dataclasses import dataclass, replace

from envkit.installed.model import Package
from envkit.installed.target import Target
from envkit.locks.conda_spec import spec_text
from envkit.locks.model import Pin
from envkit.locks.pip_spec import requirement_text


@dataclass(frozen=True, kw_only=True)
class Fixes:
    target: Target
    # The arguments with which sync finds the same lock. None when there is no lock that it can install.
    sync_arguments: tuple[str, ...] | None = None

    def sync(self, *options: str) -> str | None:
        if self.sync_arguments is None:
            return None
        return shlex.join(["envkit", "sync", *self.sync_arguments, *options, "--prefix", str(self.target.prefix)])

    def conda(self, verb: str, *arguments: str) -> str:
        return shlex.join(["conda", verb, "--prefix", str(self.target.prefix), *arguments])

    def pip(self, *arguments: str) -> str:
        return shlex.join([str(self.target.python), "-m", "pip", *arguments])

    def install(self, pin: Pin, present: Package | None = None) -> str:
        if pin.manager == "conda":
            if not self.target.is_conda:
                return f"envkit lock, then envkit sync into a new prefix: a venv cannot hold conda's {pin.name}"
            return self.sync() or self.conda("install", spec_text(pin))
        text = requirement_text(replace(pin, marker="", options=()))
        again = ["--force-reinstall", "--no-deps"] if present and pin.url else []
        return self.sync() or self.pip("install", *again, *(text.split(" ", 1) if pin.editable else [text]))

    def reinstall(self, package: Package, *sync_options: str) -> str:
        if sync := self.sync(*sync_options):
            return sync
        if package.manager == "conda":
            return self.conda("install", "--force-reinstall", f"{package.name}={package.version}={package.build}")
        wanted = ["-e", package.url] if package.editable else [package.url or f"{package.name}=={package.version}"]
        return self.pip("install", "--force-reinstall", "--no-deps", *wanted)

    def remove(self, package: Package) -> str:
        by_hand = (
            self.conda("remove", package.name) if package.manager == "conda" else self.pip("uninstall", package.name)
        )
        return self.sync() or by_hand
