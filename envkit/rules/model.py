"""Findings, checks and reports."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum, auto
from typing import Literal, NamedTuple

from envkit.packages.names import PackageKey
from envkit.redact import Redactor
from envkit.rules.fix import Fix

Severity = Literal["error", "warning", "note"]
Status = Literal["passed", "failed", "skipped"]
JobOutcome = Literal["finished", "failed", "cancelled", "timed-out", "no-ending"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")


class Rank(IntEnum):
    """How deep a fault lies. A finding can become a symptom only of one with the same or an earlier rank."""

    RECORDS = auto()
    PACKAGES = auto()
    FILES = auto()
    SYSTEM_LIBRARIES = auto()
    LOADED_LIBRARIES = auto()
    STARTUP = auto()
    OTHER = auto()


class TopicKind(Enum):
    # A package, a library or a path.
    NAME = auto()
    # A package's entry in conda-meta, or its dist-info.
    RECORD = auto()
    # What a package requires.
    REQUIREMENTS = auto()
    # The bytes in the file at a path.
    CONTENT = auto()
    # The symbol versions, such as GLIBCXX_3.4.30, that are required of a library.
    SYMBOL_VERSIONS = auto()
    # That a module cannot be imported.
    IMPORT = auto()
    UNFINISHED_SYNC = auto()


class Topic(NamedTuple):
    """Something that one finding can explain, and that another can follow from."""

    kind: TopicKind
    name: str = ""


@dataclass(frozen=True, kw_only=True)
class Clues:
    """What ties a finding to other findings and to its repair. It is never printed.

    A finding that follows from a topic is shown as a symptom of the finding that explains that topic.
    """

    explains: frozenset[Topic] = frozenset()
    follows: frozenset[Topic] = frozenset()
    # The packages that `sync` should install again.
    damaged: tuple[PackageKey, ...] = ()
    # The paths in the prefix that `sync` should set aside.
    strays: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Finding:
    rule: str
    severity: Severity = "error"
    subject: str
    message: str
    # The text of `fix_steps`, for readers of the report. envkit's own code works with the steps.
    fix: str | None = None
    file: str | None = None
    line: int | None = None
    evidence: tuple[str, ...] = ()
    symptoms: tuple[str, ...] = ()
    # For a difference between two environments: the value in the checked environment, and the value in the other.
    sides: tuple[str, str] | None = None
    # A difference in something that seldom decides whether a job runs.
    minor: bool = False
    # In a cluster check: the nodes on which this finding was made.
    nodes: tuple[str, ...] = ()
    clues: Clues = field(default=Clues(), repr=False, compare=False)
    rank: Rank = field(default=Rank.OTHER, repr=False, compare=False)
    fix_steps: Fix = field(default=Fix(), repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.fix_steps:
            object.__setattr__(self, "fix", self.fix_steps.render())


@dataclass(frozen=True, kw_only=True)
class Check:
    name: str
    status: Status
    reason: str | None = None
    seconds: float = 0.0
    detail: str | None = None
    # The check was skipped because time ran out, or because it could not get to all nodes or GPUs.
    not_reached: bool = False


@dataclass(frozen=True, kw_only=True)
class Report:
    command: str
    target: str | None = None
    compared_with: tuple[str, ...] = ()
    checks: tuple[Check, ...] = ()
    findings: tuple[Finding, ...] = ()
    gpu_tested: bool | None = None
    # Whether the environment's Python really imported its packages. None for a command that cannot do that.
    imports_tested: bool | None = None
    strict: bool = False
    # How the job ended, if the report is that of `explain` on one job.
    outcome: JobOutcome | None = None
    # Where to ask for help, from the site file.
    help: str | None = None

    @property
    def ok(self) -> bool:
        return not self.count("error") and not (self.strict and self.count("warning"))

    def count(self, severity: Severity) -> int:
        return sum(finding.severity == severity for finding in self.findings)

    def finished(self) -> "Report":
        """Return the report as it may leave envkit: worst findings first, fixes as text, and no secret in it."""
        findings = (replace(finding, fix_steps=Fix()) for finding in sorted(self.findings, key=_place))
        return replace(self, findings=tuple(findings)).without_secrets()

    def without_secrets(self, hide: Redactor | None = None) -> "Report":
        hide = hide or Redactor()
        findings = (
            replace(
                finding,
                subject=hide(finding.subject),
                message=hide(finding.message),
                fix=finding.fix and hide(finding.fix),
                fix_steps=finding.fix_steps.with_text(hide),
                file=finding.file and hide(finding.file),
                evidence=tuple(map(hide, finding.evidence)),
                symptoms=tuple(map(hide, finding.symptoms)),
                sides=finding.sides and (hide(finding.sides[0]), hide(finding.sides[1])),
            )
            for finding in self.findings
        )
        checks = (
            replace(check, reason=check.reason and hide(check.reason), detail=check.detail and hide(check.detail))
            for check in self.checks
        )
        return replace(
            self,
            findings=tuple(findings),
            checks=tuple(checks),
            compared_with=tuple(map(hide, self.compared_with)),
        )


def _place(finding: Finding) -> float:
    """Sort by severity. But a warning about an important package, such as an extra MPI, precedes minor errors."""
    if finding.severity == "warning" and finding.rank is Rank.PACKAGES and not finding.minor:
        return 0.25
    return SEVERITIES.index(finding.severity) + 0.5 * finding.minor


def not_reached(name: str, why: str = "the time ran out") -> Check:
    return Check(name=name, status="skipped", reason=f"not reached: {why}", not_reached=True)


def status_of(findings: Iterable[Finding]) -> Status:
    return "failed" if any(finding.severity == "error" for finding in findings) else "passed"
