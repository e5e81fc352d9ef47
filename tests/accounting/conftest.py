import numpy as np
import pytest

from veilsum.noise import Gaussian


@pytest.fixture
def drawn_variances(monkeypatch):
    """Replace Gaussian noise by zeros, and record the total variance of which each draw is a share."""
    variances = []

    def record_draw(noise, size, _share_count):
        variances.append(noise.variance)
        return np.zeros(size, np.int64)

    monkeypatch.setattr(Gaussian, "draw_samples", record_draw)
    return variances
