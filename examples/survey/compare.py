"""Compare the error of the local, hybrid, shuffle and central models on one real column, all at ε = 1.

python examples/survey/compare.py                 the digit labels that scikit-learn ships
python examples/survey/compare.py adult.data 3    a column of a CSV file with no header, counted from 0
"""

import csv
import sys
from pathlib import Path

import numpy as np
lazy from sklearn.datasets import load_digits

from veilsum.survey import Survey, blend, curate

EPSILON = 1
DELTA = 1e-6
TRIAL_COUNT = 40


def load_answers():
    if len(sys.argv) != 3:
        return load_digits().target
    column_index = int(sys.argv[2])
    with Path(sys.argv[1]).open(newline="", encoding="utf-8") as file:
        return np.array([row[column_index].strip() for row in csv.reader(file) if row])


def estimate_local(answers, values):
    survey = Survey(values, EPSILON)
    return survey.estimate(survey.randomize(answers))


def estimate_shuffled(answers, values):
    survey = Survey(values, EPSILON, delta=DELTA, devices=len(answers))
    return survey.estimate(survey.shuffle(survey.randomize(answers)))


def estimate_central(answers, values):
    return curate(answers, EPSILON, values=values)


def estimate_hybrid(answers, values):
    """10% of the people trust the curator, 20% trust the shuffler, and the rest use local noise."""
    central_group, shuffled_group, local_group = np.split(
        answers, [len(answers) // 10, 3 * len(answers) // 10]
    )
    return blend(
        estimate_central(central_group, values),
        estimate_shuffled(shuffled_group, values),
        estimate_local(local_group, values),
    )


ESTIMATORS = {
    "local": estimate_local,
    "hybrid": estimate_hybrid,
    "shuffled": estimate_shuffled,
    "central": estimate_central,
}

# This data is public, so its values may be read from it. A real survey declares them, or discovers them with `curate`.
answers = load_answers()
values, true_counts = np.unique(answers, return_counts=True)
print(f"{len(answers):,} people, {len(values)} values, ε = {EPSILON}. Root mean square error of a count:")
for model_name, estimator in ESTIMATORS.items():
    errors = [
        estimator(np.random.permutation(answers), values).columns["count"] - true_counts
        for _ in range(TRIAL_COUNT)
    ]
    print(f"{model_name:<9}{np.sqrt(np.mean(np.square(errors))):8.1f}")
