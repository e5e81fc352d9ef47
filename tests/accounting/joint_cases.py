"""Joint plans whose steps have recorded values from dp-accounting in joint_oracle.json."""

import json
from collections import Counter

from veilsum.analyses import joint, registry
from veilsum.noise import Gaussian

COLUMNS = {
    "age": {"min": 0, "max": 100},
    "size": {"min": 0, "max": 10},
    "arm": {"values": ["a", "b"]},
    "city": {"type": "text"},
}
COUNT = {"sql": "SELECT arm, COUNT(*) FROM data GROUP BY arm"}
MEANS = {"sql": "SELECT AVG(age), AVG(size), SUM(age * size), SUM(age + size), SUM(age - size) FROM data"}
WIDE = {"sql": f"SELECT {', '.join(f'SUM(LEAST(age, {limit}))' for limit in range(1, 41))} FROM data"}
MEDIANS = {"sql": "SELECT MEDIAN(age), MEDIAN(size) FROM data"}
SELECTION = {"sql": "SELECT city, COUNT(*) FROM data GROUP BY city"}
NETWORK = {"model": "torch", "network": "net", "input_shape": [2], "sample_rate": 0.01, "steps": 300}

# The budget's ε and δ, and the releases.
CASES = {
    "equal gaussians": (1, 1e-6, [WIDE] * 8),
    "many counts": (1, 1e-6, [COUNT] * 30),
    "weighted gaussians": (0.1, 1e-9, [WIDE | {"weight": 3}, WIDE, MEANS | {"weight": 0.5}]),
    "large budget": (8, 1e-5, [WIDE] * 3 + [COUNT] * 2),
    "count and gaussian": (1, 1e-6, [COUNT, WIDE]),
    "quantiles": (1, 1e-6, [MEDIANS] * 3 + [WIDE] * 3),
    "selection": (2, 1e-7, [SELECTION, MEDIANS, COUNT, WIDE | {"weight": 4}]),
    "distinct pure steps": (1, 1e-5, [MEDIANS | {"weight": 1 + index / 7} for index in range(14)]),
    "sampled steps": (3, 1e-9, [NETWORK | {"weight": 2}, COUNT, WIDE]),
}


def build_config(releases, budget=None, **keys):
    """Return a study with `releases`, which are named r0, r1, …."""
    table = {
        "name": "joint",
        "unit": "row",
        "budget": budget or {"epsilon": 1, "delta": 1e-6},
        "columns": COLUMNS,
        "networks": {"net": {"factory": "net.py:build", "sha256": "0" * 64}},
        "releases": {f"r{index}": release for index, release in enumerate(releases)},
    }
    return registry.build_study_config(table | keys, None)


def plan_all(config):
    """Return the plan of each release. A network is taken to have four weights."""
    releases = [joint.attach_allocation(config, release, ()) for release in config.releases.values()]
    return [joint.plan_release(config, release, parameter_count=4)[0] for release in releases]


def list_steps(plans):
    """Return [mechanism, noise scale over sensitivity, step count, sampling rate if any] for each distinct step."""
    counts = Counter()
    for step in (step for plan in plans for step in plan.steps):
        aggregate = step.aggregate
        if isinstance(step.noise, Gaussian):
            kind, multiplier = "gaussian", (step.noise.variance / aggregate.l2_sensitivity_squared) ** 0.5
        else:
            kind = "count" if aggregate.l1_sensitivity == 1 else "laplace"
            multiplier = step.noise.scale / aggregate.l1_sensitivity
        counts[kind, float(f"{float(multiplier):.7g}"), aggregate.sampling_rate] += 1
    return [
        [kind, multiplier, count, *([rate] if rate < 1 else [])]
        for (kind, multiplier, rate), count in sorted(counts.items())
    ]


def describe_case(name):
    """Return the steps of a case and its charge, without the δ of partition selection."""
    epsilon, delta, releases = CASES[name]
    plans = plan_all(build_config(releases, {"epsilon": epsilon, "delta": delta}))
    charge = plans[0].allocation.cost
    step_delta = charge.delta - sum(plan.zcdp_cost.delta for plan in plans)
    return {"steps": list_steps(plans), "epsilon": float(charge.epsilon), "delta": float(step_delta)}


if __name__ == "__main__":
    print(json.dumps({name: describe_case(name) for name in CASES}))
