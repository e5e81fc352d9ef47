"""Privacy accounting: arithmetic on ε, δ and ρ, and noise calibration.

Every result is rounded conservatively: a reported ε or δ is an upper bound, and so is a calibrated noise scale.
"""

from veilsum.accounting.budget import Amount, PrivacyCost
from veilsum.accounting.dpsgd import sgd_epsilon, sgd_noise_multiplier
from veilsum.accounting.gaussian import compute_gaussian_delta, gaussian_sigma
from veilsum.accounting.shuffle import shuffled_epsilon

__all__ = [
    "Amount",
    "PrivacyCost",
    "compute_gaussian_delta",
    "gaussian_sigma",
    "sgd_epsilon",
    "sgd_noise_multiplier",
    "shuffled_epsilon",
]
