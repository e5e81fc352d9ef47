"""Write an ethics application, a privacy report or a manuscript, from the study file and the ledger alone."""

from veilsum.report.builder import PrivacyReport, build, resolve_output_format, write
from veilsum.report.manuscript import write_manuscript

__all__ = ["PrivacyReport", "build", "resolve_output_format", "write", "write_manuscript"]
