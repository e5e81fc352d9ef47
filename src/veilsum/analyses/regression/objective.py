"""A model's mean log-likelihood as the optimizers see it: its coordinates, and noisy measurements of its derivatives.

A *point* has a row for each score: its weights on the design row z, then the scaled nuisance parameters. `families`
defines the natural parameters to which it maps. "Hessian" means that of the mean loss, so it is positive
semi-definite, and "gradient" means that of the mean log-likelihood, so it points uphill.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from veilsum.aggregates.likelihoods import Norm
from veilsum.aggregates.regression import MAX_ROW_SUM, Statistic, StepParameters, Transform
from veilsum.analyses.regression.families import Family, NuisanceScaling
from veilsum.analyses.regression.imputation import Imputation
from veilsum.analyses.regression.schedule import NoisyMatrix, StepSchedule
from veilsum.analyses.regression.standardization import FeatureStatistics
from veilsum.analyses.regression.whitening import (
    Whitening,
    build_contrasts,
    estimate_row_norm,
    flatten_transform,
    join_blocks,
)
from veilsum.plan import Float64Array


class Coordinates(NamedTuple):
    """The coordinates in which rows are clipped and derivatives are measured.

    Attributes:
        matrix: Maps the intercept and the standardized terms to z.
        scaling: The coordinates of the nuisance parameters.
        second_moments: The expected Hessian of one score's row of a point, relative to the family's curvature.
        to_natural: Maps a point's row to the natural parameters, by multiplication from the right.
        basis: Orthonormal columns that span the identifiable rows: any intercept, the terms, then the nuisance.
        row_norm: The norm of a typical z.
    """

    matrix: Float64Array
    scaling: NuisanceScaling
    second_moments: Float64Array
    to_natural: Float64Array
    basis: Float64Array
    row_norm: float

    def compute_score_norm(self, points: Float64Array) -> float:
        """Return the root mean square over the rows of the scores that a point, or a difference of points, gives."""
        return math.sqrt(max(float(np.sum(points @ self.second_moments * points)), 0))


class Clipping(NamedTuple):
    """The clipping radius of a row's score, and the envelope from which its weight is computed."""

    radius: float
    envelope: tuple[float, float]


class Objective(NamedTuple):
    """What all the steps of one optimization share."""

    family: Family
    statistics: FeatureStatistics
    whitening: Whitening
    imputation: Imputation
    norm: Norm

    @property
    def design_width(self) -> int:
        return len(self.whitening.centers) + 1

    @property
    def initial_natural(self) -> Float64Array:
        """The natural parameters of the model with no features."""
        family = self.family
        intercepts = family.initial_intercepts[:, None]
        rest = np.append(np.zeros(self.design_width - 1), family.initial_nuisance)
        return np.hstack([intercepts, np.tile(rest, (len(intercepts), 1))])

    @property
    def score_contrasts(self) -> Float64Array:
        """Orthonormal rows that span the identifiable scores. Adding a constant to several scores has no effect."""
        score_count = len(self.family.initial_intercepts)
        return np.ones((1, 1)) if score_count == 1 else build_contrasts(score_count)

    @property
    def site_indices(self) -> NDArray[np.intp]:
        """The index in the sites' gradient of each element of a flattened point."""
        weight_count = len(self.family.initial_intercepts) * self.design_width
        return np.append(np.arange(weight_count), weight_count + self.family.nuisance_indices)

    def build_coordinates(self, matrix: Float64Array, term_moments: Float64Array) -> Coordinates:
        """Return the coordinates of z = `matrix` · (1, s), given the second moments of z without its intercept."""
        sign = self.family.intercept_sign
        intercept_moment = 0 if sign else float(matrix[0, 0]) ** 2
        design_moments = join_blocks(intercept_moment, term_moments)
        row_norm = estimate_row_norm(design_moments, self.norm)
        scaling = self.family.scale_nuisance(max(row_norm, 1), self.norm)
        to_natural = join_blocks(matrix, scaling.matrix)
        width = len(matrix)
        if sign:
            to_natural[1:width, width:] = sign * matrix[1:, :1]
            to_natural[1:width, 0] = 0
        terms = self.whitening.basis
        terms = terms @ np.linalg.eigh(terms.T @ term_moments @ terms)[1]
        basis = join_blocks(np.ones((1, 0 if sign else 1)), terms, np.eye(len(scaling.matrix)))
        return Coordinates(
            matrix, scaling, join_blocks(design_moments, scaling.curvature), to_natural, basis, row_norm
        )

    def build_initial_coordinates(self) -> Coordinates:
        """Return the coordinates that the whitening stage estimated."""
        return self.build_coordinates(self.whitening.matrix, self.whitening.second_moments[1:, 1:])

    def build_transform(self, coordinates: Coordinates) -> Transform:
        """Return the sites' transform. An unused intercept is zero, so that it takes none of a row's norm."""
        matrix = coordinates.matrix.copy()
        if self.family.intercept_sign:
            matrix[0] = 0
        return self.whitening.build_transform(matrix)._replace(imputation=self.imputation.parameters)

    def build_parameters(
        self,
        statistic: Statistic,
        coordinates: Coordinates,
        point: Float64Array,
        clipping: Clipping,
        limit: float = 1,
    ) -> StepParameters:
        """Return the parameters of a step that measures `statistic` at `point`."""
        width = self.design_width
        coefficients = point[:, :width] @ coordinates.matrix[:, 1:]
        variances = np.mean([self.imputation.compute_residual_variances(row) for row in coefficients], axis=0)
        nuisance = point[0, width:] @ coordinates.scaling.matrix
        return StepParameters(
            statistic=statistic,
            radius=clipping.radius,
            limit=limit,
            envelope=clipping.envelope,
            weights=point[:, :width],
            imputation_variances=np.minimum(variances, 4),
            likelihood=self.family.encode_likelihood(nuisance, coordinates.scaling),
            transform=flatten_transform(self.build_transform(coordinates)),
        )

    def measure_gradient(
        self,
        schedule: StepSchedule,
        coordinates: Coordinates,
        point: Float64Array,
        clipping: Clipping,
        fraction: float = 0,
        reserve: int = 0,
    ) -> tuple[Float64Array, float]:
        """Return the noisy mean gradient at `point`, in its identifiable directions, and an element's error."""
        parameters = self.build_parameters(Statistic.GRADIENT, coordinates, point, clipping)
        total = schedule.measure(parameters, fraction, reserve=reserve)
        unit = clipping.radius / MAX_ROW_SUM / self.statistics.row_count
        stderr = total.stddev * unit
        # A mean far beyond the radius comes from a faulty site.
        max_magnitude = 100 * (clipping.radius + stderr)
        gradient = np.clip(total.values[self.site_indices] * unit, -max_magnitude, max_magnitude)
        contrasts = self.score_contrasts
        projected = contrasts.T @ (contrasts @ gradient.reshape(point.shape) @ coordinates.basis)
        return projected @ coordinates.basis.T, stderr

    def measure_matrix(
        self, schedule: StepSchedule, parameters: StepParameters, row_bound: float, fraction: float
    ) -> NoisyMatrix:
        """Return a noisy Hessian or mean of score products, with respect to the flattened point."""
        width = schedule.aggregate.gradient_size
        matrix = schedule.measure_matrix(parameters, width, row_bound, self.statistics.row_count, fraction)
        return NoisyMatrix(matrix.values[np.ix_(self.site_indices, self.site_indices)], matrix.stderr)
