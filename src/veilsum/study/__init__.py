"""The `Study` class and its backends."""

from veilsum.study.study import Study

__all__ = ["Study"]
