"""Describe a study's threat model, predict its accuracy and recommend a trust model, without reading data."""

from veilsum.threats.advisor import Advice, advise
from veilsum.threats.preview import StudyPreview, plan

__all__ = ["Advice", "StudyPreview", "advise", "plan"]
