"""Write a manuscript from a study's released results: a Word file, and each figure as SVG and PDF."""

from veilsum.report.manuscript.writer import write_manuscript

__all__ = ["write_manuscript"]
