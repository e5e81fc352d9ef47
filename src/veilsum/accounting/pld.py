"""Privacy loss distributions (PLDs) of the Poisson-sampled Gaussian mechanism, and their composition.

Claim: the ε computed here is an upper bound, including all discretization and floating-point error.

**One step.** A person makes k contributions of norm at most 1, each sampled with probability q. The step is dominated
by the pair P = Σⱼ wⱼ N(j, σ²) and Q = N(0, σ²), where w is Binomial(k, q) (Zhu, Dong and Wang 2022 for k = 1;
Choquette-Choo et al. 2024 for larger k). The privacy loss ln P/Q increases with x.

**Discretization.** The mass between two adjacent grid losses is split between them so that P and Q both keep their
totals, which can only increase δ at every ε (Doroshenko et al. 2022). δ also increases with every mass and every loss,
so each rounding error is covered by adding mass or by moving mass to a higher loss.

**Composition** uses the FFT (Koskela, Jälkö and Honkela 2020). With S the total loss, δ(ε) = E max(0, 1 − e^(ε − S)).
Three effects could make the result too small:

- *Wrap-around.* A cyclic convolution only adds mass to the grid points of its window. The mass above the window is
  bounded by Chernoff's inequality and counted as infinite loss. The mass below it does not affect an ε inside it.
- *Rounding.* A bound on the FFT's error is added to every mass (Higham 2002, chapter 24).
- *That error bound exceeding a small δ.* The masses are exponentially tilted: multiplied by e^(λ × loss) before the
  FFT and divided by it afterwards. Tilting commutes with convolution, and makes the masses that determine ε large.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

POINTS_PER_STDDEV = 16  # discretization then adds under 0.1% to the variance of the loss
MAX_GRID_POINTS = 2**17
MAX_GRID_TERMS = 2**21  # grid points × mixture components
MAX_FFT_SIZE = 2**21
TRUNCATION_FRACTION = 1e-4  # the fraction of δ that each truncation may cost
ULP = 2.0**-52

_erfc = np.frompyfunc(math.erfc, 1, 1)

type Float64Array = NDArray[np.float64]


class PrivacyLossDistribution(NamedTuple):
    """A discretized PLD: `masses[i]` has a loss of at most (first_index + i) × spacing + loss_error."""

    first_index: int
    spacing: float
    masses: Float64Array
    infinity_mass: float
    loss_error: float

    @property
    def losses(self) -> Float64Array:
        """The grid loss of each mass."""
        return (self.first_index + np.arange(len(self.masses), dtype=np.float64)) * self.spacing


class GaussianMixture(NamedTuple):
    """The distribution P without its negligible components, which weigh `dropped_mass`. The first mean is 0."""

    sigma: float
    means: Float64Array
    log_weights: Float64Array
    dropped_mass: float
    negligible_mass: float

    @classmethod
    def from_sampling(
        cls, sigma: float, sample_rate: float, contributions: int, negligible_mass: float
    ) -> Self:
        """Build the mixture whose weights are Binomial(`contributions`, `sample_rate`)."""
        means = np.arange(contributions + 1.0)
        log_binomials = np.array([math.log(math.comb(contributions, j)) for j in range(contributions + 1)])
        log_weights = (
            log_binomials + means * math.log(sample_rate) + (contributions - means) * math.log1p(-sample_rate)
        )
        is_retained = (log_weights > math.log(negligible_mass / contributions)) | (means <= 1)
        dropped_mass = 2 * float(np.exp(log_weights[~is_retained]).sum())
        return cls(sigma, means[is_retained], log_weights[is_retained], dropped_mass, negligible_mass)

    def compute_log_terms(self, x: Float64Array) -> Float64Array:
        """Return the logarithm of each component's term of P/Q at `x`, one row per component."""
        means = self.means[:, None]
        log_terms: Float64Array = self.log_weights[:, None] + means * (x - means / 2) / self.sigma**2
        return log_terms

    def compute_loss(self, x: Float64Array) -> Float64Array:
        """Return the privacy loss ln P/Q at `x`."""
        return log_sum_exp(self.compute_log_terms(x))


class CompositionWindow(NamedTuple):
    """The range of total losses that the FFT covers, and the tilt λ. Any choice is valid; a good one is tight."""

    min_loss: float
    span: float
    tilt: float
    orders: Float64Array
    cumulants: Float64Array  # upper bounds on ln E e^(order × S)


def compute_pld_epsilon(
    sigma: float, sample_rate: float, step_count: int, delta: float, contributions: int = 1
) -> float:
    """Return an upper bound on the ε of `step_count` sampled Gaussian steps, or infinity.

    Two neighboring datasets have the same relation (add or remove) at every step, so each relation is composed
    separately.
    """
    negligible_mass = delta * TRUNCATION_FRACTION / step_count
    mixture = GaussianMixture.from_sampling(sigma, sample_rate, contributions, negligible_mass)
    min_spacing = 0.0
    with np.errstate(under="ignore"):
        for _ in range(4):
            plds = discretize_losses(mixture, min_spacing)
            windows = [choose_window(pld, step_count, delta) for pld in plds]
            min_spacing = max(window.span for window in windows) / MAX_FFT_SIZE * 2
            if min_spacing < 2 * plds[0].spacing:
                return max(
                    compute_composed_epsilon(pld, step_count, delta, window)
                    for pld, window in zip(plds, windows, strict=True)
                )
    return math.inf


def compose_sampled_steps(
    sigma: float, sample_rate: float, step_count: int, delta: float, contributions: int
) -> list[PrivacyLossDistribution] | None:
    """Return the whole PLD of `step_count` steps for removing and for adding a person, to compose with other steps.

    The masses are upper bounds that are precise at `delta`. The result is None if no FFT can hold them.
    """
    negligible_mass = delta * TRUNCATION_FRACTION / step_count
    mixture = GaussianMixture.from_sampling(sigma, sample_rate, contributions, negligible_mass)
    min_spacing = 0.0
    with np.errstate(under="ignore"):
        for _ in range(4):
            plds = discretize_losses(mixture, min_spacing)
            windows = [_choose_whole_window(pld, step_count, delta) for pld in plds]
            min_spacing = max(window.span for window in windows) / MAX_FFT_SIZE * 2
            if min_spacing < 2 * plds[0].spacing:
                return [
                    _compose_whole_distribution(pld, step_count, delta, window)
                    for pld, window in zip(plds, windows, strict=True)
                ]
    return None


def discretize_losses(
    mixture: GaussianMixture, min_spacing: float = 0.0
) -> tuple[PrivacyLossDistribution, PrivacyLossDistribution]:
    """Return the PLDs for removing the person (ln P/Q under P) and for adding the person (ln Q/P under Q)."""
    first_index, spacing, grid = _build_loss_grid(mixture, min_spacing)
    edges, loss_error = _invert_loss(mixture, grid)
    q_masses, q_errors = _compute_normal_masses(edges / mixture.sigma)
    p_masses = np.zeros(len(q_masses))
    p_errors = np.zeros(len(q_masses))
    for mean, log_weight in zip(mixture.means, mixture.log_weights, strict=True):
        masses, errors = _compute_normal_masses((edges - mean) / mixture.sigma)
        p_masses += math.exp(log_weight) * masses
        p_errors += math.exp(log_weight) * (errors + masses * _bound_weight_error(mixture))
    remove_pld = _split_masses(first_index, spacing, p_masses + p_errors, q_masses - q_errors, loss_error)
    last_index = first_index + len(grid) - 1
    add_pld = _split_masses(
        -last_index, spacing, (q_masses + q_errors)[::-1], (p_masses - p_errors)[::-1], loss_error
    )
    return remove_pld._replace(infinity_mass=remove_pld.infinity_mass + mixture.dropped_mass), add_pld


def choose_window(pld: PrivacyLossDistribution, step_count: int, delta: float) -> CompositionWindow:
    """Choose a window and a tilt around the Chernoff estimate of ε at `delta`."""
    losses = pld.losses
    log_masses = np.log(pld.masses)
    max_magnitude = np.abs(losses).max()
    orders = np.geomspace(0.01 / (step_count * max_magnitude), 4 / pld.spacing, 48)
    step_cumulants = np.array([log_sum_exp(log_masses + order * losses) for order in orders])
    cumulants = step_count * (step_cumulants + 1e-13 * (1 + orders * max_magnitude))
    best_index = int(np.argmin((cumulants - math.log(delta)) / orders))
    tilt = 0.7 * float(orders[best_index])
    tail_exponent = -math.log(delta * TRUNCATION_FRACTION)
    min_loss = max(0.0, float((cumulants[best_index] - 10) / orders[best_index]))
    above_tilt = orders > tilt
    max_loss = ((cumulants[above_tilt] - tilt * min_loss + tail_exponent) / (orders[above_tilt] - tilt)).min()
    span = max(min(max_loss, step_count * losses[-1]) - min_loss, tail_exponent / tilt)
    return CompositionWindow(min_loss, float(span), tilt, orders, cumulants)


def compute_composed_epsilon(
    pld: PrivacyLossDistribution, step_count: int, delta: float, window: CompositionWindow
) -> float:
    """Return an ε at which `step_count` steps with the given `pld` spend at most `delta`, or infinity."""
    total_losses, masses = _compose_losses(pld, step_count, window)
    with np.errstate(over="ignore"):
        mass_above_window = np.exp(window.cumulants - window.orders * total_losses[-1]).min()
    # The finite masses total at most 1 + 1e-8, and they are summed with a relative error below 1e-7.
    remaining_delta = delta * (1 - 1e-6) - 1.1 * (step_count * pld.infinity_mass + mass_above_window)
    if remaining_delta <= 0:
        return math.inf
    low = total_losses[0]
    high = min(total_losses[-1], step_count * max(pld.losses[-1], 0))
    while high - low > 1e-7 * high + 1e-12:
        middle = (low + high) / 2
        start = np.searchsorted(total_losses, middle)
        spent_delta = masses[start:] @ -np.expm1(middle - total_losses[start:])
        if spent_delta <= remaining_delta:
            high = middle
        else:
            low = middle
    return float(high * (1 + 1e-12) + step_count * pld.loss_error)


def log_sum_exp(log_values: Float64Array) -> Float64Array:
    """Return ln Σ exp(`log_values`) over the first axis, without overflow."""
    maximum = log_values.max(axis=0)
    log_sum: Float64Array = maximum + np.log(np.exp(log_values - maximum).sum(axis=0))
    return log_sum


def _choose_whole_window(pld: PrivacyLossDistribution, step_count: int, delta: float) -> CompositionWindow:
    """Return a window with at most `delta` × `TRUNCATION_FRACTION` of the mass on each side, by Chernoff's bound."""
    window = choose_window(pld, step_count, delta)
    mirrored = pld._replace(first_index=1 - pld.first_index - len(pld.masses), masses=pld.masses[::-1])
    tail_exponent = -math.log(delta * TRUNCATION_FRACTION)
    max_loss, negated_min_loss = (
        float(((side.cumulants + tail_exponent) / side.orders).min())
        for side in (window, choose_window(mirrored, step_count, delta))
    )
    return window._replace(min_loss=-negated_min_loss, span=max_loss + negated_min_loss + pld.spacing)


def _compose_whole_distribution(
    pld: PrivacyLossDistribution, step_count: int, delta: float, window: CompositionWindow
) -> PrivacyLossDistribution:
    """Compose with and without the tilt, which bound the upper tail and the bulk, and keep the smaller of each mass."""
    _, bulk_masses = _compose_losses(pld, step_count, window._replace(tilt=0.0))
    _, tail_masses = _compose_losses(pld, step_count, window)
    # The finite masses of all steps total at most 1.1.
    infinity_mass = 1.1 * step_count * pld.infinity_mass + 2 * delta * TRUNCATION_FRACTION
    first_index = math.floor(window.min_loss / pld.spacing)
    masses = np.minimum(bulk_masses, tail_masses)
    return PrivacyLossDistribution(
        first_index, pld.spacing, masses, infinity_mass, step_count * pld.loss_error
    )


def _bound_weight_error(mixture: GaussianMixture) -> float:
    """Return a bound on the rounding error of each log weight and of the sum over the components."""
    summation_allowance = 1000 if len(mixture.means) > 2 else 0
    return 16 * ULP * (float(np.abs(mixture.log_weights).max()) + summation_allowance + 1)


def _build_loss_grid(mixture: GaussianMixture, min_spacing: float) -> tuple[int, float, Float64Array]:
    """Return the first index, the spacing and the losses of a grid.

    Any grid is valid. This one is fine relative to the standard deviation of the loss, and omits only negligible tails.
    """
    sigma = mixture.sigma
    tail_exponent = -math.log(mixture.negligible_mass)
    min_x = -sigma * math.sqrt(2 * tail_exponent)
    max_x = (mixture.means + sigma * np.sqrt(2 * np.maximum(mixture.log_weights + tail_exponent, 0))).max()
    min_loss, max_loss = mixture.compute_loss(np.array([min_x, max_x]))

    z_scores = np.linspace(-6, 6, 25)
    sample_losses = mixture.compute_loss((mixture.means[:, None] + sigma * z_scores).ravel())
    sample_weights = np.exp(mixture.log_weights[:, None] - z_scores * z_scores / 2).ravel()
    loss_stddev = math.sqrt(np.cov(sample_losses, aweights=sample_weights, ddof=0))

    max_points = min(MAX_GRID_POINTS, MAX_GRID_TERMS // len(mixture.means))
    preferred_spacing = min(loss_stddev / POINTS_PER_STDDEV, 0.02)
    spacing = max(preferred_spacing, (max_loss - min_loss) / max_points, min_spacing, 1e-12)
    first_index = math.floor(min_loss / spacing)
    return first_index, spacing, np.arange(first_index, math.ceil(max_loss / spacing) + 1) * spacing


def _invert_loss(mixture: GaussianMixture, grid: Float64Array) -> tuple[Float64Array, float]:
    """Return the x at which the loss equals each value of `grid`, and a bound on the error in the loss.

    P/Q minus its constant term is log-convex, so Newton's method converges from any start to the right of the root.
    """
    loss_infimum = mixture.log_weights[0]
    means = mixture.means[1:, None]
    target_losses = grid[grid > loss_infimum]
    target_log_sums = target_losses + np.log(-np.expm1(loss_infimum - target_losses))
    x = ((target_log_sums - mixture.log_weights[1:, None]) * mixture.sigma**2 / means + means / 2).min(axis=0)
    max_iterations = 30 if len(means) > 1 else 0  # with one component, the start is the root
    for _ in range(max_iterations):
        log_terms = mixture.compute_log_terms(x)[1:]
        log_sums = log_sum_exp(log_terms)
        residuals = log_sums - target_log_sums
        x -= residuals * mixture.sigma**2 / (means * np.exp(log_terms - log_sums)).sum(axis=0)
        if np.abs(residuals).max() < 1e-9:
            break
    x = np.maximum.accumulate(x)
    rounding_error = 16 * ULP * (np.abs(target_losses).max() + abs(loss_infimum)) + _bound_weight_error(
        mixture
    )
    loss_error = float(np.abs(mixture.compute_loss(x) - target_losses).max() + 2 * rounding_error)
    return np.concatenate([np.full(len(grid) - len(x), -np.inf), x]), loss_error


def _compute_normal_masses(edges: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Return the standard normal mass below, between and above `edges`, and a bound on the error of each mass."""
    z_scores = np.concatenate([[-np.inf], edges, [np.inf]])
    magnitudes = np.minimum(np.abs(z_scores), 40)
    tails = _erfc(magnitudes / math.sqrt(2)).astype(np.float64) / 2
    tail_errors = 4 * ULP * (8 + magnitudes**2) * tails + 1e-300
    # Each side of the mean is computed from its own tail, where floats are precise. The one interval that contains
    # the mean needs 1 added, which costs one more rounding.
    contains_mean = np.diff(z_scores > 0)
    masses = np.diff(np.where(z_scores > 0, -tails, tails)) + contains_mean
    return masses, tail_errors[1:] + tail_errors[:-1] + contains_mean * ULP


def _split_masses(
    first_index: int,
    spacing: float,
    max_masses: Float64Array,
    min_reference_masses: Float64Array,
    loss_error: float,
) -> PrivacyLossDistribution:
    """Split the mass of each interval between the grid losses at its two ends.

    `max_masses` are upper bounds under the distribution that the loss is drawn from. `min_reference_masses` are lower
    bounds under the other distribution of the pair. Both include the two unbounded intervals.
    """
    inner_masses = max_masses[1:-1]
    lower_losses = (first_index + np.arange(len(max_masses) - 2)) * spacing
    min_likelihood_ratios = np.exp(np.minimum(lower_losses, 700) - 2 * loss_error)
    excess_masses = inner_masses - min_likelihood_ratios * np.maximum(min_reference_masses[1:-1], 0)
    upper_masses = np.clip(excess_masses / -math.expm1(-spacing) * (1 + 8 * ULP), 0, inner_masses)
    masses = np.concatenate([max_masses[:1], upper_masses]) + np.append(inner_masses - upper_masses, 0)
    return PrivacyLossDistribution(
        first_index, spacing, masses * (1 + 4 * ULP), float(max_masses[-1]), loss_error
    )


def _compose_losses(
    pld: PrivacyLossDistribution, step_count: int, window: CompositionWindow
) -> tuple[Float64Array, Float64Array]:
    """Return the total losses in `window`, and an upper bound on the mass of each."""
    fft_size = 2 ** math.ceil(math.log2(window.span / pld.spacing + 2))
    log_tilted = np.log(pld.masses) + window.tilt * pld.losses
    log_scale = float(log_sum_exp(log_tilted))
    tilted = np.exp(log_tilted - log_scale + 8 * ULP * (np.abs(log_tilted) + abs(log_scale) + 1)) + 1e-300
    wrapped = np.bincount(np.arange(len(tilted)) % fft_size, tilted, fft_size).astype(np.float64)
    convolved = _convolve_power(wrapped, step_count)

    start_index = math.floor(window.min_loss / pld.spacing)
    total_losses = (float(start_index) + np.arange(fft_size)) * pld.spacing
    tilted_masses = np.roll(convolved, (step_count * pld.first_index - start_index) % fft_size)
    rounding_error = 8 * ULP * (abs(step_count * log_scale) + window.tilt * np.abs(total_losses))
    log_inverse_tilt = step_count * log_scale - window.tilt * total_losses + rounding_error
    return total_losses, np.exp(np.minimum(np.log(tilted_masses) + log_inverse_tilt, 1))


def _convolve_power(masses: Float64Array, step_count: int) -> Float64Array:
    """Return an upper bound on the cyclic convolution of `step_count` copies of `masses`, which sum to 1.

    The error of each FFT output is at most `fft_error` times the L1 norm of the input. So a coefficient a has an error
    of at most `fft_error`, and its power at most step_count × fft_error × (|a| + fft_error)^(step_count − 1). The
    exponentiation and the inverse FFT each add at most the same amount again.
    """
    fft_error = 8 * ULP * math.log2(2 * len(masses))
    spectrum = np.fft.rfft(masses)
    magnitude_bounds = (np.abs(spectrum) + fft_error) ** (step_count - 1)
    is_significant = magnitude_bounds > 1e-200
    powers = np.zeros_like(spectrum)
    powers[is_significant] = spectrum[is_significant] ** step_count
    error_bound = 2 * (3 * step_count * fft_error * magnitude_bounds.sum()) / len(masses) + 1e-199
    upper_bounds: Float64Array = np.maximum(np.fft.irfft(powers, len(masses)), 0) + error_bound
    return upper_bounds
