"""Print tests/accounting/joint_oracle.json: dp-accounting's ε for the steps of each joint plan.

    python -m tests.accounting.joint_cases | PEER_PYTHON benchmarks/peers/dp_accounting_joint.py

Input maps each case to its `steps`, `delta` and `epsilon`. dp-accounting's optimistic estimate is a lower bound.
"""

import functools
import json
import sys

from dp_accounting.pld import privacy_loss_distribution as pld


def compute_epsilon(case, is_pessimistic):
    options = {
        "pessimistic_estimate": is_pessimistic,
        "use_connect_dots": is_pessimistic,
        "value_discretization_interval": 2e-5 * case["epsilon"],
    }
    distributions = []
    for mechanism, multiplier, count, *sampling in case["steps"]:
        if mechanism == "gaussian" and not sampling:
            distributions.append(pld.from_gaussian_mechanism(multiplier / count**0.5, **options))
            continue
        if mechanism == "gaussian":
            step = pld.from_gaussian_mechanism(multiplier, sampling_prob=sampling[0], **options)
        elif mechanism == "count":
            step = pld.from_discrete_laplace_mechanism(1 / multiplier, **options)
        else:
            step = pld.from_laplace_mechanism(multiplier, **options)
        distributions.append(step.self_compose(count))
    composed = functools.reduce(lambda first, second: first.compose(second), distributions)
    return composed.get_epsilon_for_delta(case["delta"])


lines = []
for name, case in json.load(sys.stdin).items():
    case |= {"lower_bound": compute_epsilon(case, False), "estimate": compute_epsilon(case, True)}
    lines.append(f"{json.dumps(name)}: {json.dumps(case)}")
print("{\n" + ",\n".join(lines) + "\n}")
