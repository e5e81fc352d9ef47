"""The terms of a regression model, their imputation, and the linear predictor of a released model.

A numeric feature has one *base term*. A categorical feature has an indicator for each group, including the null group.
A *product* of two base terms is a term of an interaction. Arrays hold one example in each column.

Claim: a column of each result depends only on the same column of the input and on the parameters, and no cell or
parameter causes an error or a warning. Floats are added only by `add_rows`, whose order is fixed.
"""

import itertools
from collections.abc import Sequence
from typing import ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from veilsum.aggregates.features import (
    Feature,
    NumericFeature,
    clip_finite,
    get_term_count,
    to_group_indices,
)
from veilsum.config.fitted_model import MAX_IMPUTATION_TERMS, MAX_MODEL_MAGNITUDE
from veilsum.plan import Float64Array

IMPUTATION_SWEEPS = 12  # Gauss–Seidel sweeps for a row with several null features


class TermLayout(msgspec.Struct, frozen=True):
    """The features of a model, and the indices of the two base terms of each product."""

    tag: ClassVar[str] = "term_layout"

    features: tuple[Feature, ...]
    products: tuple[tuple[int, int], ...] = ()

    @property
    def blocks(self) -> list[slice]:
        """The base terms of each feature."""
        offsets = itertools.accumulate(map(get_term_count, self.features), initial=0)
        return list(itertools.starmap(slice, itertools.pairwise(offsets)))

    @property
    def base_count(self) -> int:
        return sum(map(get_term_count, self.features))

    @property
    def term_count(self) -> int:
        return self.base_count + len(self.products)

    @property
    def imputation_size(self) -> int:
        """The parameters of an imputation: each base term's mean and, unless there are many, a square matrix."""
        count = self.base_count
        return count + (count**2 if count <= MAX_IMPUTATION_TERMS else 0)

    def get_predictor_size(self, score_count: int) -> int:
        """Return the number of parameters that `compute_linear_scores` takes."""
        return 2 * self.base_count + self.imputation_size + score_count * (1 + self.term_count)


def add_rows(values: Float64Array) -> Float64Array:
    """Return the sum of each column, in row order. The order of `sum` would depend on the number of columns."""
    total: Float64Array = values[0].copy()
    for row in values[1:]:
        total += row
    return total


def encode_base_terms(
    layout: TermLayout, values: Sequence[Float64Array], imputation: Float64Array
) -> tuple[Float64Array, NDArray[np.bool_]]:
    """Return the base terms with nulls imputed, and a mask of the null features.

    A null feature's terms are their means, plus the matrix times the other terms' deviations from their means.

    Args:
        layout: The model's terms.
        values: A row for each feature: numbers within ±MAX_MODEL_MAGNITUDE or NaN, or group indices.
        imputation: The means and then the matrix, all within ±MAX_MODEL_MAGNITUDE.
    """
    row_count = len(values[0])
    means, matrix = np.split(imputation, [layout.base_count])
    terms = np.empty((len(means), row_count))
    is_null = np.empty((len(layout.features), row_count), np.bool_)
    imputed_blocks = []
    for index, (feature, block) in enumerate(zip(layout.features, layout.blocks, strict=True)):
        if isinstance(feature, NumericFeature):
            terms[block] = values[index]
            is_null[index] = np.isnan(values[index])
            imputed_blocks.append(block)
        else:
            groups = to_group_indices(values[index], feature)
            terms[block] = groups == np.arange(feature.group_count)[:, None]
            is_null[index] = groups == feature.group_count - 1
            imputed_blocks.append(slice(block.start, block.stop - 1))
    incomplete = np.flatnonzero(is_null.any(axis=0))
    if len(incomplete):
        terms[:, incomplete] = _impute_terms(
            terms[:, incomplete], is_null[:, incomplete], imputed_blocks, means, matrix
        )
    return terms, is_null


def _impute_terms(
    terms: Float64Array,
    is_null: NDArray[np.bool_],
    blocks: list[slice],
    means: Float64Array,
    matrix: Float64Array,
) -> Float64Array:
    """Fill in `terms`, whose columns each have a null feature. `blocks` has the terms to impute for each feature."""
    for block, mask in zip(blocks, is_null, strict=True):
        terms[block, mask] = means[block, None]
    if not matrix.any():
        return terms
    coefficients = matrix.reshape(len(means), -1, 1)
    needs_sweep = is_null
    for _ in range(IMPUTATION_SWEEPS):
        for index in np.flatnonzero(needs_sweep.any(axis=1)):
            block = blocks[index]
            columns = np.flatnonzero(needs_sweep[index])
            deviations = terms[:, columns] - means[:, None]
            for term in range(block.start, block.stop):
                shifts = np.add.accumulate(coefficients[term] * deviations)[-1]
                terms[term, columns] = np.clip(
                    means[term] + shifts, -MAX_MODEL_MAGNITUDE, MAX_MODEL_MAGNITUDE
                )
        needs_sweep = is_null & (is_null.sum(axis=0) > 1)
    return terms


def compute_linear_scores(layout: TermLayout, values: Float64Array, predictor: Float64Array) -> Float64Array:
    """Return a released model's finite linear predictors, shaped (scores, examples).

    Args:
        layout: The model's terms.
        values: Starts with a row for each feature: unclipped numbers with NaN for null, or group indices.
        predictor: Each base term's lower bound, each one's upper bound, an imputation, and for each score the
            intercept and the coefficients. Any values are safe.
    """
    base_count = layout.base_count
    finite = clip_finite(predictor, -MAX_MODEL_MAGNITUDE, MAX_MODEL_MAGNITUDE)
    lows, highs, imputation, weights = np.split(
        finite, np.cumsum([base_count, base_count, layout.imputation_size])
    )
    clipped = values[: len(layout.features)].copy()
    for feature, block, row in zip(layout.features, layout.blocks, clipped, strict=True):
        if isinstance(feature, NumericFeature):
            np.clip(row, lows[block.start], highs[block.start], out=row)
    terms, _ = encode_base_terms(layout, list(clipped), imputation)
    intercepts, *coefficients = weights.reshape(-1, 1 + layout.term_count).T[:, :, None]
    scores: Float64Array = np.repeat(intercepts, values.shape[1], axis=1)
    products = (terms[first] * terms[second] for first, second in layout.products)
    for term_coefficients, term in zip(coefficients, itertools.chain(terms, products), strict=True):
        scores += term_coefficients * term
    return scores
