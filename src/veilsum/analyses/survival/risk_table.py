"""Life tables from noisy counts of events and censorings.

Negative cells are not clipped at zero, because that would add rows to every empty cell of the tail, and so to every
risk set. The noise cancels in the sums, and only the quantities that are computed from them are made monotone.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from veilsum.inference.equations import CellNoise
from veilsum.inference.ranks import compute_suffix_sums, fit_histogram, fit_nonincreasing
from veilsum.plan import Float64Array


class RiskTable(NamedTuple):
    """The noisy life table of each group.

    Attributes:
        events: The events in each step, shaped (groups, steps).
        at_risk: The rows at risk in each step: its own events and censored rows, and those of later steps.
        event_noise: The noise in the events of one group and step.
        censoring_noise: The noise in the censored rows of one group and step.
    """

    events: Float64Array
    at_risk: Float64Array
    event_noise: CellNoise
    censoring_noise: CellNoise

    @property
    def group_count(self) -> int:
        return len(self.events)

    @property
    def step_count(self) -> int:
        return int(self.events.shape[1])

    @property
    def at_risk_stddev(self) -> Float64Array:
        """The standard deviation of the noise in one group's risk set at each step."""
        step_variance = self.event_noise.variance + self.censoring_noise.variance
        return np.sqrt(step_variance * compute_suffix_sums(np.ones(self.step_count)))

    def to_feasible(self) -> Self:
        """Return the nearest table with no negative counts, for variances and weights. Its sums barely differ."""
        at_risk = np.array([fit_nonincreasing(row) for row in self.at_risk])
        events = np.array([fit_histogram(row) for row in self.events])
        return self._replace(events=np.minimum(events, at_risk), at_risk=at_risk)

    def select_groups(self, mask: NDArray[np.bool_]) -> Self:
        """Return the table of the groups for which `mask` is true."""
        return self._replace(events=self.events[mask], at_risk=self.at_risk[mask])

    def find_nonempty_groups(self) -> NDArray[np.bool_]:
        """Return which groups appear to have a row at risk."""
        is_nonempty: NDArray[np.bool_] = self.at_risk[:, 0] > 0.5 + self.at_risk_stddev[0]
        return is_nonempty
