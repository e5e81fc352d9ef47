"""The fitted model and the noisy marginals that describe its quality, as a ledger stores them.

A coordinator may forge an answer, so each type validates its own shape.
"""

from collections.abc import Sequence
from typing import Annotated, Self

import msgspec
import numpy as np

from veilsum.aggregates.marginals import MAX_DECIMAL_PLACES
from veilsum.analyses.synthesis.columns import get_numeric_range
from veilsum.analyses.synthesis.model import Conditional
from veilsum.config.columns import resolve_columns
from veilsum.config.schema import ColumnDeclaration
from veilsum.errors import Error
from veilsum.sql.expressions import Column

MAX_LOGIT = 1e4

type _Index = Annotated[int, msgspec.Meta(ge=0, le=2**20)]
type _Probability = Annotated[float, msgspec.Meta(ge=0, le=1)]
type _Magnitude = Annotated[float, msgspec.Meta(ge=0)]


class StoredColumn(msgspec.Struct, frozen=True):
    """One modeled column. Its cells are its categories or the intervals of `edges`, then null.

    Attributes:
        name: Its name.
        edges: For a number or date, the start of each interval, then the end of the last. Dates are days since 1970.
        decimal_places: The precision of a number or date, or None if it is continuous or a category.
        probabilities: The probability of each cell.
        bins: The bin of each cell.
        measured_groups: The group of each cell in the last noisy histogram.
        measured_shares: That histogram, as fractions of all rows.
        noise_stddev: The standard deviation of the noise in each of those fractions.
    """

    name: str
    edges: tuple[float, ...]
    decimal_places: Annotated[int, msgspec.Meta(ge=0, le=MAX_DECIMAL_PLACES)] | None
    probabilities: tuple[_Probability, ...]
    bins: tuple[_Index, ...]
    measured_groups: tuple[_Index, ...]
    measured_shares: tuple[float, ...]
    noise_stddev: _Magnitude

    def __post_init__(self) -> None:
        is_valid = (
            len(self.probabilities) == len(self.bins) == len(self.measured_groups) > 1
            and len(set(self.bins)) == self.bin_count
            and set(self.measured_groups) == set(range(len(self.measured_shares)))
            and (np.diff(self.edges) > 0).all()
        )
        if not is_valid:
            raise ValueError("the cells of a column do not match its bins or edges")

    @property
    def bin_count(self) -> int:
        return max(self.bins) + 1


class StoredConditional(msgspec.Struct, frozen=True):
    """A `Conditional`, whose logits are little-endian 32-bit floats in row-major order."""

    column_index: _Index
    parents: tuple[_Index, ...]
    logits: bytes

    @classmethod
    def from_conditional(cls, conditional: Conditional) -> Self:
        logits = np.clip(conditional.logits, -MAX_LOGIT, MAX_LOGIT).astype("<f4")
        return cls(conditional.column_index, conditional.parents, logits.tobytes())

    def to_conditional(self, columns: Sequence[StoredColumn]) -> Conditional:
        """Decode the logits. Raise ValueError if they do not fit `columns`."""
        row_count = 1 + sum(columns[parent].bin_count for parent in self.parents)
        logits = np.frombuffer(self.logits, "<f4").reshape(row_count, columns[self.column_index].bin_count)
        if not (np.abs(logits) <= MAX_LOGIT).all():
            raise ValueError(f"a logit is not within ±{MAX_LOGIT:g}")
        return Conditional(self.column_index, self.parents, logits)


class StoredPair(msgspec.Struct, frozen=True, array_like=True):
    """A measured pair of columns. Each association is Cramér's V over the groups of its last measurement.

    Attributes:
        first: The index of one column.
        second: The index of the other.
        round_count: The number of rounds that measured it.
        measured: The association that the noisy marginals suggest, after allowing for their noise.
        measured_low: The start of its 95% credible interval.
        measured_high: The end of that interval.
        synthetic: The association in the model.
    """

    first: _Index
    second: _Index
    round_count: _Index
    measured: _Probability
    measured_low: _Probability
    measured_high: _Probability
    synthetic: _Probability


class StoredSynthesis(msgspec.Struct, frozen=True, tag="synthesis", tag_field="analysis"):
    """A model from which synthetic rows are drawn. It does not depend on later changes to the study file.

    Attributes:
        declarations: The modeled columns, and the derived columns that are recomputed from them.
        output_names: The columns of the output.
        row_count: The noisy number of rows.
        row_count_stddev: The standard deviation of its noise.
        columns: The modeled columns.
        conditionals: One for each modeled column, in sampling order.
        pairs: The pairs that were measured.
        notes: Remarks that should be read with the rows.
    """

    declarations: dict[str, ColumnDeclaration]
    output_names: tuple[str, ...]
    row_count: Annotated[int, msgspec.Meta(ge=1)]
    row_count_stddev: _Magnitude
    columns: tuple[StoredColumn, ...]
    conditionals: tuple[StoredConditional, ...]
    pairs: tuple[StoredPair, ...]
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        try:
            declared, source_columns = resolve_columns(self.declarations)
        except Error as error:
            raise ValueError(str(error)) from None
        is_valid = (
            sorted(column.name for column in source_columns) == sorted(column.name for column in self.columns)
            and all(_matches_declaration(column, declared[column.name]) for column in self.columns)
            and 0 < len(self.output_names) == len(declared.keys() & self.output_names)
            and all(pair.first < pair.second < len(self.columns) for pair in self.pairs)
        )
        if not is_valid:
            raise ValueError("its columns do not match its declarations")
        order = [conditional.column_index for conditional in self.conditionals]
        if sorted(order) != list(range(len(self.columns))):
            raise ValueError("it needs one conditional for each column")
        for position, conditional in enumerate(self.conditionals):
            if not set(conditional.parents) <= set(order[:position]):
                raise ValueError("a column precedes its parent")
            conditional.to_conditional(self.columns)


def _matches_declaration(stored: StoredColumn, column: Column) -> bool:
    if column.values:
        return not stored.edges and len(stored.bins) == len(column.values) + 1
    if len(stored.edges) != len(stored.bins) or not (column.bounds or column.dates):
        return False
    low, high = get_numeric_range(column)
    return low <= stored.edges[0] and stored.edges[-2] <= high and stored.edges[-1] <= high + abs(high) + 1
