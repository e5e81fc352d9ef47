"""Surveys of devices that each hold one answer, in the local, shuffle and hybrid models. See docs/surveys.md."""

from veilsum.survey.device import Device
from veilsum.survey.estimation import SurveyEstimate
from veilsum.survey.hybrid import blend, curate
from veilsum.survey.reports import Reports
from veilsum.survey.shuffler import Key
from veilsum.survey.survey import Survey

__all__ = ["Device", "Key", "Reports", "Survey", "SurveyEstimate", "blend", "curate"]
