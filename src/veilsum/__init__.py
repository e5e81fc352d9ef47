"""Private statistics and models, from one table or from organisations that may not pool their data."""

import logging

from veilsum.errors import (
    AttestationError,
    BudgetExceeded,
    DataError,
    Error,
    InputError,
    LedgerError,
    PartyError,
    QueryError,
    ReleaseInterrupted,
    StudyError,
)
lazy import veilsum.accounting as accounting
lazy import veilsum.attestation as attestation
lazy import veilsum.audit as audit
lazy import veilsum.report as report
lazy import veilsum.secagg as secagg
lazy import veilsum.survey as survey
lazy import veilsum.threats as threats
lazy import veilsum.torch as torch  # noqa: F401 - not in __all__, because it needs an extra
lazy from veilsum.analyses.regression.model import Model
lazy from veilsum.estimators import LinearRegression, LogisticRegression
lazy from veilsum.noise.mechanisms import gaussian, laplace
lazy from veilsum.results.base import Finding, Result
lazy from veilsum.study import Study
lazy from veilsum.survey import Survey

__version__ = "0.1.0"

logging.getLogger("veilsum").addHandler(logging.NullHandler())

__all__ = [
    "AttestationError",
    "BudgetExceeded",
    "DataError",
    "Error",
    "Finding",
    "InputError",
    "LedgerError",
    "LinearRegression",
    "LogisticRegression",
    "Model",
    "PartyError",
    "QueryError",
    "ReleaseInterrupted",
    "Result",
    "Study",
    "StudyError",
    "Survey",
    "accounting",
    "attestation",
    "audit",
    "gaussian",
    "laplace",
    "report",
    "secagg",
    "survey",
    "threats",
]


def __dir__() -> list[str]:
    """List the names in `__all__`, so that introspection does not import the optional subpackages."""
    return [*__all__, "__version__"]
