"""What every checking command returns."""

from envkit.findings.model import Check, Finding, Report, Severity, Status

__all__ = ["Check", "Finding", "Report", "Severity", "Status"]
