"""What a project asks for, wherever it wrote that down."""

import re
from dataclasses import dataclass, replace

from envkit.locks.model import Lock, Pin

# conda's names of the packages that are compiled against one build of torch, and come from the same place as it.
TORCH_FAMILY = re.compile(r"pytorch(-[gc]pu)?|torch(vision|audio|text|data|codec)?")


@dataclass(frozen=True, kw_only=True)
class Project:
    # The packages, channels, pip options, variables and Python versions.
    wishes: Lock
    # The files or the environment that they were read from.
    sources: tuple[str, ...] = ()
    # The text of the requirements file, if that has all of the PyPI packages. The spec then keeps its comments.
    pip_text: str = ""
    # The dependencies that the project's own code declares, if that code is installed as an editable.
    declared: tuple[Pin, ...] = ()
    # Versions to keep where they cause no conflict: those of another tool's lock, or of the environment.
    preferred: tuple[Pin, ...] = ()
    # What to tell the user about how the project was read or changed.
    notes: tuple[str, ...] = ()

    def with_pins(self, pins: list[Pin], *notes: str) -> "Project":
        """Return the project with other packages."""
        has_same_text = [pin for pin in pins if pin.manager == "pip"] == self.wishes.of("pip")
        return replace(
            self,
            wishes=replace(self.wishes, pins=tuple(pins)),
            pip_text=self.pip_text if has_same_text else "",
            notes=(*self.notes, *notes),
        )

    @property
    def conda_torch(self) -> Pin | None:
        return next((pin for pin in self.wishes.of("conda") if re.fullmatch(r"pytorch(-[gc]pu)?", pin.name)), None)
