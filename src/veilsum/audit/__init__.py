"""Test a study's privacy mechanisms empirically, on synthetic data.

An audit can find privacy violations, but cannot prove that there are none.
"""

from veilsum.audit.report import AuditReport, Demonstration, ReleaseAudit
from veilsum.audit.runner import run

__all__ = ["AuditReport", "Demonstration", "ReleaseAudit", "run"]
