"""What every lock format is read into: pins, the lock that holds them, and the snapshot that a lock may come from."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

import msgspec

from envkit.errors import InputError
from envkit.packages.names import Manager, PackageKey, normal_name
from envkit.rules import Family, Finding, Fix, Rule, Severity
from envkit.rules.selection import words

LOCK_PARTIAL = Rule(
    id="lock-partial",
    family=Family.LOCKS,
    meaning="The file does not pin everything that is installed, so some packages were not compared.",
    harm="A package that it leaves out could be wrong without being reported.",
    remedy="Make a full lock with `envkit lock` or `envkit freeze`.",
)

LOCK_LINE_UNREADABLE = Rule(
    id="lock-line-unreadable",
    family=Family.LOCKS,
    meaning="A line of a lock or listing was not understood, and so not compared.",
    harm="A difference could hide there.",
    remedy="Correct the line, or make it a comment.",
)

SNAPSHOT_KIND = "envkit-snapshot"
SNAPSHOT_SCHEMA = 1
# The command-line options that select a part of a lock.
ChoiceOption = Literal["environment", "platform", "group", "extra"]


class Coverage(IntEnum):
    """How completely a file lists the packages of one manager. This decides how an unlisted package is reported."""

    NOTHING = 0
    # The file asks for some packages. It is normal that others are installed too.
    PARTIAL = 1
    # The file has only exact pins, so it is probably complete. An unlisted package is a warning.
    LISTING = 2
    # The file lists every package. An unlisted package is an error.
    LOCKED = 3


@dataclass(frozen=True, kw_only=True)
class Pin:
    """What a lock says about one package. It may be an exact build, a range of versions, or just a name."""

    manager: Manager
    # The name is empty if the lock gives only a path or a repository, and not the package that it holds.
    name: str
    # The allowed versions, in the manager's own syntax. Empty allows any version.
    spec: str = ""
    build: str = ""
    channel: str = ""
    url: str = ""
    # The URLs of this release's wheels and sdist on an index. Unlike `url`, they do not require that exact source.
    file_urls: tuple[str, ...] = ()
    # Each has the form "sha256:HEX". A conda package must match all its hashes, and a PyPI package any one of them.
    hashes: tuple[str, ...] = ()
    # The package's dependencies, in its manager's syntax. None means that the file does not record them.
    depends: tuple[str, ...] | None = None
    marker: str = ""
    extras: tuple[str, ...] = ()
    editable: bool = False
    # The package need not be installed. If it is, its version must match, as with a pip constraint.
    optional: bool = False
    # The file may be meant for pip, although it reads like conda's. So pip's copy of the package meets this pin too.
    accepts_pip: bool = False
    # The package is built after all others are installed, because its build uses them.
    built_last: bool = False
    # pip's options for this one requirement, such as --config-settings.
    options: tuple[str, ...] = ()
    # The packages and spec files that asked for the package. Only a solver fills this in.
    via: tuple[str, ...] = field(default=(), compare=False)
    file: str | None = None
    line: int | None = None

    @property
    def key(self) -> PackageKey:
        """The package's identity. A pin with no name is identified by its URL."""
        return PackageKey(self.manager, normal_name(self.manager, self.name) or self.url)

    @property
    def version(self) -> str | None:
        """The only version that the pin allows, or None if it allows several."""
        version = self.spec.removeprefix("==").removeprefix("=")
        return version if self.spec.startswith("==") and not set(version) & set("*,|") else None

    @property
    def is_exact(self) -> bool:
        if self.manager == "conda":
            return bool(self.version and self.build and "*" not in self.build)
        return bool(self.version or self.url)

    @property
    def is_repository(self) -> bool:
        return self.url.startswith(("git+", "hg+", "svn+", "bzr+"))

    def digest(self, algorithm: str) -> str:
        """Return the hex digits of the pin's first hash of this algorithm, or "" if it has none."""
        return next((h.partition(":")[2] for h in self.hashes if h.startswith(f"{algorithm}:")), "")


@dataclass(frozen=True)
class UnreadableLine:
    """A line of a lock that its reader did not understand."""

    file: str
    line: int | None
    text: str
    # Why the line cannot be read, as a clause with no full stop, such as "it is not a requirement".
    cause: str

    def as_finding(self) -> Finding:
        """Return the warning for a command that can go on without this line, as `diff` can."""
        return LOCK_LINE_UNREADABLE.finding(
            severity="warning",
            subject=f"{self.file}:{self.line}" if self.line else self.file,
            message=f"This line was not compared: {self.cause}.",
            fix=Fix.say("correct the line, or make it a comment"),
            file=self.file,
            line=self.line,
            evidence=(self.text.strip()[:200],),
        )

    def as_error(self) -> InputError:
        """Return the error for a command that needs every line, as `sync` does."""
        return InputError(self.file, self.cause, self.line)


@dataclass(frozen=True, kw_only=True)
class Lock:
    """The contents of one or more lock files or package listings, for one platform."""

    # How reports name the files, such as "requirements.txt (requirements)".
    sources: tuple[str, ...] = ()
    pins: tuple[Pin, ...] = ()
    conda: Coverage = Coverage.NOTHING
    pip: Coverage = Coverage.NOTHING
    channels: tuple[str, ...] = ()
    pip_options: tuple[str, ...] = ()
    # The environment variables that activation sets, as pairs of a name and a value.
    variables: tuple[tuple[str, str], ...] = ()
    unreadable_lines: tuple[UnreadableLine, ...] = ()
    # Reasons, apart from unreadable lines, why a comparison with this lock may be incomplete or misleading.
    caveats: tuple[Finding, ...] = ()
    # The Python versions that the lock is for, such as ">=3.10". Used if the lock does not pin conda's python.
    python: str = ""
    # What a pasted bug report says about its machine, as pairs such as ("driver", "550.54").
    facts: tuple[tuple[str, str], ...] = ()
    # The snapshot that the lock was read from, if the only file was a snapshot.
    snapshot: "Snapshot | None" = None
    # False if the file does not say which packages make up an environment. A bug report, for example, shows a few.
    installable: bool = True
    # The lock was written from an existing environment, whose owner may have left out a dependency on purpose.
    is_frozen: bool = False
    # The options that have a meaning for at least one of the files.
    choice_options: frozenset[ChoiceOption] = frozenset()

    @property
    def obstacles(self) -> list[Pin]:
        """The required pins that are not exact. `sync` cannot install these, because it does not run a solver."""
        exact = {pin.key for pin in self.pins if pin.is_exact}
        return [pin for pin in self.pins if not pin.optional and pin.key not in exact]

    @property
    def is_exact(self) -> bool:
        """Whether `sync` can install this lock as it is."""
        return self.installable and not self.obstacles and not self.unreadable_lines

    @property
    def remarks(self) -> tuple[Finding, ...]:
        """All findings about the lock's own files: unreadable lines first, then the caveats."""
        return (*(line.as_finding() for line in self.unreadable_lines), *self.caveats)

    def coverage(self, manager: Manager) -> Coverage:
        return self.conda if manager == "conda" else self.pip

    def of(self, manager: Manager) -> list[Pin]:
        """Return the pins of one manager."""
        return [pin for pin in self.pins if pin.manager == manager]


@dataclass(frozen=True, kw_only=True)
class Choice:
    """The user's selection from a lock that holds several environments, platforms, groups or extras."""

    environment: str = ""
    platform: str = ""
    groups: tuple[str, ...] = ()
    extras: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, environment: str | None, platform: str | None, groups: str | Iterable[str], extras: str | Iterable[str]
    ) -> "Choice":
        """Return the choice for a command's options. Groups and extras may be separated by commas."""
        return cls(environment=environment or "", platform=platform or "", groups=words(groups), extras=words(extras))

    @property
    def given(self) -> dict[ChoiceOption, str]:
        """The options that the user gave, with their values."""
        values: dict[ChoiceOption, str] = {
            "environment": self.environment,
            "platform": self.platform,
            "group": ",".join(self.groups),
            "extra": ",".join(self.extras),
        }
        return {option: value for option, value in values.items() if value}

    def arguments(self) -> list[str]:
        """Return the command-line options that make this choice."""
        return [f"--{option}={value}" for option, value in self.given.items()]


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    """One installed package in a snapshot."""

    manager: Manager
    name: str
    version: str
    build: str = ""
    channel: str = ""
    url: str = ""
    hashes: tuple[str, ...] = ()
    editable: bool = False
    # The prefix of the lower layer that has the package. Empty for the environment's own packages.
    layer: str = ""

    @property
    def key(self) -> PackageKey:
        return PackageKey.of(self.manager, self.name)

    def as_pin(self) -> Pin:
        fields = msgspec.structs.asdict(self)
        del fields["layer"]
        return Pin(spec=f"=={fields.pop('version')}", **fields)


class Problem(msgspec.Struct, frozen=True):
    """A finding of `doctor`, as a snapshot stores it."""

    rule: str
    severity: Severity
    subject: str
    message: str


class Snapshot(msgspec.Struct, frozen=True, kw_only=True):
    """One environment and its host. The fields are the keys of the JSON file that `envkit snapshot` writes."""

    schema: int = SNAPSHOT_SCHEMA
    kind: str = SNAPSHOT_KIND
    envkit: str = ""
    created: str = ""
    platform: str
    python: str
    packages: tuple[Entry, ...]
    # Each of these three sections is None if it could not be read. Paths start with $PREFIX or ~ where possible.
    libraries: dict[str, str] | None = None
    host: dict[str, str] | None = None
    variables: dict[str, str] | None = None
    findings: tuple[Problem, ...] = ()

    def as_json(self) -> str:
        return json.dumps(msgspec.to_builtins(self), indent=1) + "\n"

    def as_lock(self) -> Lock:
        """Return a lock that pins exactly the snapshot's packages."""
        pins = tuple(entry.as_pin() for entry in self.packages)
        has_conda = any(pin.manager == "conda" for pin in pins)
        return Lock(
            pins=pins,
            conda=Coverage.LOCKED if has_conda else Coverage.NOTHING,
            pip=Coverage.LOCKED,
            python="" if has_conda or not self.python else f"=={self.python}.*",
            snapshot=self,
        )


def merge(locks: Sequence[Lock]) -> Lock:
    """Return one lock with the contents of all, and with the highest coverage that any has for each manager."""
    return Lock(
        sources=tuple(dict.fromkeys(source for lock in locks for source in lock.sources)),
        pins=tuple(dict.fromkeys(pin for lock in locks for pin in lock.pins)),
        conda=max((lock.conda for lock in locks), default=Coverage.NOTHING),
        pip=max((lock.pip for lock in locks), default=Coverage.NOTHING),
        channels=tuple(dict.fromkeys(channel for lock in locks for channel in lock.channels)),
        pip_options=tuple(dict.fromkeys(option for lock in locks for option in lock.pip_options)),
        variables=tuple(dict(pair for lock in locks for pair in lock.variables).items()),
        unreadable_lines=tuple(dict.fromkeys(line for lock in locks for line in lock.unreadable_lines)),
        caveats=tuple(dict.fromkeys(caveat for lock in locks for caveat in lock.caveats)),
        python=",".join(dict.fromkeys(lock.python for lock in locks if lock.python)),
        facts=tuple(fact for lock in locks for fact in lock.facts),
        snapshot=locks[0].snapshot if len(locks) == 1 else None,
        installable=all(lock.installable for lock in locks),
        is_frozen=bool(locks) and all(lock.is_frozen for lock in locks),
        choice_options=frozenset(option for lock in locks for option in lock.choice_options),
    )


def coverage_of(pins: Iterable[Pin]) -> Coverage:
    """Infer the coverage from the pins, for a format that does not say whether it lists every package."""
    required = [pin for pin in pins if not pin.optional]
    if not required:
        return Coverage.NOTHING
    if not all(pin.version or pin.url for pin in required):
        return Coverage.PARTIAL
    from_index = [pin for pin in required if not pin.url]
    return Coverage.LOCKED if from_index and all(pin.hashes for pin in from_index) else Coverage.LISTING


def cannot_vouch(file: str, message: str) -> Finding:
    """Return a note that the file leaves something out, so that the comparison with it is incomplete."""
    return LOCK_PARTIAL.finding(severity="note", subject=file, message=message, file=file)
