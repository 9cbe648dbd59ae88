"""What every checking command returns."""

from envkit.findings.model import Check, Clues, Finding, Report, Severity, Status

__all__ = ["Check", "Clues", "Finding", "Report", "Severity", "Status"]
