"""The accuracy of private linear regression."""

from collections.abc import Iterator

import numpy as np
from sklearn import datasets
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

from benchmarks import tasks
from benchmarks.harness import PUBLIC_DATA_DIRECTORY, Row


def measure_r2(name: str, task: tasks.Task, target: str, split_count: int) -> Row:
    features = [feature for feature in task.features if feature != target]
    results = []
    for train, test in task.generate_splits(split_count):
        with task.open_study(train, site_count=5) as study:
            model = study.train("linear", target=target, features=features, epsilon=0.8, delta=1e-7)
        design = task.build_design_matrix(train).drop(columns=target)
        baseline = LinearRegression().fit(design.loc[train.index], train[target])
        pooled_predictions = baseline.predict(design.loc[test.index])
        results.append(
            (r2_score(test[target], model.predict(test)), r2_score(test[target], pooled_predictions))
        )
    private_r2, pooled_r2 = np.mean(results, axis=0)
    return Row(f"{name}, 5 sites, ε = 0.8, δ = 1e-07", f"R² {private_r2:.3f}", f"pooled {pooled_r2:.3f}")


def run() -> Iterator[Row]:
    diabetes = tasks.load_diabetes()
    progression = tasks.Task(
        diabetes.frame.assign(t=datasets.load_diabetes().target), diabetes.bounds | {"t": (0, 400)}
    )
    yield measure_r2("diabetes, progression", progression, "t", 10)
    data_directory = PUBLIC_DATA_DIRECTORY / "data"
    if not data_directory.is_dir():
        return
    heart = tasks.load_heart(data_directory, complete=True)
    adult = tasks.load_adult(data_directory)
    yield measure_r2("heart, top heart rate", heart, "x3", 10)
    yield measure_r2("Adult, hours", adult, "x4", 2)
    yield measure_r2("Adult, hours, loose bounds", adult.widen_bounds(), "x4", 2)
