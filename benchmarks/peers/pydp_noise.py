"""Print PyDP's secure draws per CPU second. It has no array call, so its rate holds at any size."""

import json
import time

from pydp.algorithms.numerical_mechanisms import GaussianMechanism, LaplaceMechanism

VALUES = [i / 7 for i in range(100_000)]


def measure_rate(mechanism):
    add_noise = mechanism.add_noise
    durations = []
    for _ in range(3):
        start = time.process_time()
        list(map(add_noise, VALUES))
        durations.append(time.process_time() - start)
    return len(VALUES) / min(durations)


laplace = LaplaceMechanism(epsilon=1.0, sensitivity=1.0)
gaussian = GaussianMechanism(epsilon=1.0, delta=1e-6, sensitivity=1.0)
print(json.dumps({"Laplace": measure_rate(laplace), "Gaussian": measure_rate(gaussian)}))
