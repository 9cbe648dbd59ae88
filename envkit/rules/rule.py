"""A rule: one kind of fault, with its id, its weight and its page in the manual."""

from dataclasses import dataclass
from enum import Enum

from envkit.rules.fix import Fix
from envkit.rules.model import Clues, Finding, Rank, Severity

# The rules of all modules that are imported so far, by id. `registry.all_rules` imports every module with rules.
DEFINED: dict[str, "Rule"] = {}
_NO_CLUES = Clues()


class Family(Enum):
    """A section of the manual's page of rules."""

    PACKAGES = "Packages"
    FILES = "Files"
    IMPORTS = "Imports"
    LINKING = "Linking"
    HOST = "Host"
    SNAPSHOTS = "Two environments"
    LOCKS = "Locks"
    SMOKE = "Smoke tests"
    CLUSTER = "Clusters"
    JOBS = "Job scripts and configs"
    HANGS = "Jobs that hang"
    LOGS = "Failed jobs"


@dataclass(frozen=True, kw_only=True, eq=False)
class Rule:
    """Define each rule once, as a constant beside the code that checks it. Defining it registers it."""

    id: str
    family: Family
    # The usual severity. A finding may have another.
    severity: Severity = "error"
    rank: Rank = Rank.OTHER
    # The rule names no cause, so two of its findings with different subjects are different faults.
    is_generic: bool = False
    # The rule's page in the manual: what the finding means, why it matters, and how to fix it.
    meaning: str
    harm: str
    remedy: str

    def __post_init__(self) -> None:
        if DEFINED.setdefault(self.id, self) is not self:
            raise ValueError(f"The rule {self.id} is defined twice.")

    def finding(
        self,
        *,
        subject: str,
        message: str,
        fix: Fix | None = None,
        severity: Severity | None = None,
        file: str | None = None,
        line: int | None = None,
        evidence: tuple[str, ...] = (),
        symptoms: tuple[str, ...] = (),
        sides: tuple[str, str] | None = None,
        minor: bool = False,
        nodes: tuple[str, ...] = (),
        clues: Clues = _NO_CLUES,
    ) -> Finding:
        """Return a finding of this rule. `Finding` describes the arguments."""
        return Finding(
            rule=self.id,
            severity=severity or self.severity,
            subject=subject,
            message=message,
            fix_steps=fix or Fix(),
            file=file,
            line=line,
            evidence=evidence,
            symptoms=symptoms,
            sides=sides,
            minor=minor,
            nodes=nodes,
            clues=clues,
            rank=self.rank,
        )

    def raised(self, finding: Finding) -> bool:
        """Tell whether the finding belongs to this rule."""
        return finding.rule == self.id

    def sections(self) -> list[tuple[str, str]]:
        """Return the headings of the rule's page, each with its text."""
        return [("What it means", self.meaning), ("Why it hurts", self.harm), ("How to fix it", self.remedy)]
