"""The requests for regression models. Their tags and fields are the keys of a declared release."""

from typing import Annotated, Literal

import msgspec

from veilsum.analyses.base import Label
from veilsum.config.requests import TrainingRequest


class _RegressionOptions(TrainingRequest, frozen=True, kw_only=True):
    """The options that all models share.

    Attributes:
        treatment: The entry of `features` whose coefficients get more of the budget.
        missing: Whether a null feature is imputed from the row's other features, or the row is dropped.
        reference: The reference category of each feature for which it is not the first.
        confidence: The level of the confidence intervals.
    """

    treatment: str | None = None
    missing: Literal["impute", "drop"] = "impute"
    reference: dict[str, Label] | None = None
    confidence: Annotated[float, msgspec.Meta(ge=0.5, le=0.9999)] = 0.95


class LogisticRequest(_RegressionOptions, frozen=True, tag="logistic"):
    """A logistic regression of `target` on `features`, over the rows that satisfy `where`."""

    target: str
    features: tuple[str, ...]
    where: str | None = None


class LinearRequest(_RegressionOptions, frozen=True, tag="linear"):
    """A linear regression of `target` on `features`, over the rows that satisfy `where`."""

    target: str
    features: tuple[str, ...]
    where: str | None = None


class PoissonRequest(_RegressionOptions, frozen=True, tag="poisson"):
    """A Poisson regression of the count `target`, whose mean is proportional to the column `exposure`."""

    target: str
    features: tuple[str, ...]
    where: str | None = None
    exposure: str | None = None


class OrdinalRequest(_RegressionOptions, frozen=True, tag="ordinal"):
    """A proportional-odds regression of `target`, whose categories are ordered as they are declared."""

    target: str
    features: tuple[str, ...]
    where: str | None = None


class CoxRequest(_RegressionOptions, frozen=True, tag="cox"):
    """A proportional-hazards regression, with a baseline hazard for each category of `strata`."""

    time: str
    event: str
    features: tuple[str, ...]
    where: str | None = None
    strata: str | None = None

    @property
    def target(self) -> str:
        return self.event


RegressionRequest = LogisticRequest | LinearRequest | PoissonRequest | OrdinalRequest | CoxRequest
