"""The whole paper of examples/stroke_trial: each estimate beside its non-private counterpart, and the running time.

Each run is a fresh study with fresh noise. The estimates shown are those of the first run. A ratio is the median over
the runs of the private interval's width over the pooled one's, on the log scale for odds, risk and hazard ratios.
"""

import contextlib
import functools
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import special, stats
from statsmodels.miscmodels.ordinal_model import OrderedModel

import veilsum
from benchmarks.harness import BENCHMARK_DIRECTORY, PUBLIC_DATA_DIRECTORY, Row, isolate_spending_record
from veilsum.inference.intervals import NORMAL_CRITICAL_VALUE, Estimate
from veilsum.report.builder import load_report_data
from veilsum.results.charts import format_estimate

RUN_COUNT = 9
STUDY_PATH = BENCHMARK_DIRECTORY.parent / "examples/stroke_trial/study.toml"
DATA_PATH = PUBLIC_DATA_DIRECTORY / "data/ist/ist.csv"
COUNTRIES = ("UK", "ITAL", "SWIT", "POLA", "NETH")
LAST_DAY = 180
TRAINING_CONDITION = "is_italian == 0"
# The column of the pooled table for each term of a model.
TERM_COLUMNS = {
    "aspirin = Y": "aspirin",
    "age": "age",
    "sex = M": "sex",
    "pressure": "pressure",
    "consciousness = impaired": "consciousness",
    "fibrillation = Y": "fibrillation",
}
BASELINE_LEVELS = {
    "age": None,
    "sex": "M",
    "pressure": None,
    "consciousness": "impaired",
    "fibrillation": "Y",
}
SUBGROUP_LEVELS = {"sex": ("F", "M"), "age_group": (False, True), "consciousness": ("alert", "impaired")}


class Comparison(NamedTuple):
    """A private estimate and the pooled one."""

    label: str
    private: Estimate
    pooled: Estimate
    is_ratio: bool = False

    @property
    def width_ratio(self) -> float:
        limits = np.array([self.private[1:3], self.pooled[1:3]])
        with np.errstate(divide="ignore"):
            private_width, pooled_width = np.diff(np.log(limits) if self.is_ratio else limits).ravel()
        return float(private_width / pooled_width)


def run() -> Iterator[Row]:
    frame = load_pooled_rows()
    runs = []
    size_errors = []
    for _ in range(RUN_COUNT):
        with copy_example() as study_path:
            results = veilsum.Study.load(study_path).run()
            shown = {entry.title: entry.result for entry in load_report_data(study_path).entries}
        runs.append(list(compare_results(shown, frame)))
        size_errors.append(
            np.subtract(list_arm_sizes(results, shown), np.bincount(frame.aspirin.astype(int)))
        )
    for comparisons in zip(*runs, strict=True):
        label, private, pooled, is_ratio = comparisons[0]
        texts = (format_estimate(estimate, is_ratio=is_ratio) for estimate in (private, pooled))
        yield Row(label, *texts, f"{np.median([each.width_ratio for each in comparisons]):.2f}")
    combined, *separate = np.sqrt(np.mean(np.square(size_errors), axis=(0, 2)))
    yield Row(
        "RMSE of an arm's n: combined, against Table 1, the treatment effect and the curves alone",
        f"{combined:.0f}",
        ", ".join(f"{error:.0f}" for error in separate),
        f"{combined / min(separate):.2f}",
    )
    yield measure_commands()


@contextlib.contextmanager
def copy_example() -> Iterator[Path]:
    """Yield the path of a copy of the example with its data, and with no record of earlier spending."""
    with tempfile.TemporaryDirectory() as directory, isolate_spending_record():
        shutil.copy(DATA_PATH, Path(directory, "IST_corrected.csv"))
        yield Path(shutil.copy(STUDY_PATH, directory))


def measure_commands() -> Row:
    """Time the two commands that make the paper, with the start of each interpreter."""

    def get_cpu_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    with copy_example() as study_path:
        start_cpu_seconds, start_time = get_cpu_seconds(), time.perf_counter()
        for arguments in (
            ["run", study_path],
            ["manuscript", study_path, "--out", study_path.with_name("paper")],
        ):
            subprocess.run([sys.executable, "-m", "veilsum", *arguments], check=True, capture_output=True)
        seconds = (
            f"{time.perf_counter() - start_time:.1f} s; {get_cpu_seconds() - start_cpu_seconds:.1f} CPU s"
        )
    return Row("`veilsum run`, then `veilsum manuscript`", seconds)


@functools.cache
def load_pooled_rows() -> pd.DataFrame:
    """Return the five countries' rows, with each column coded as a number and clipped as the study declares."""
    raw = pd.read_csv(DATA_PATH, encoding="latin-1", low_memory=False).query("COUNTRY in @COUNTRIES")
    outcome = raw.OCCODE.where(raw.OCCODE.between(1, 4))
    columns = {
        "aspirin": raw.RXASP == "Y",
        "age": raw.AGE,
        "age_group": raw.AGE >= 75,
        "sex": raw.SEX == "M",
        "pressure": raw.RSBP.clip(70, 250),
        "consciousness": raw.RCONSC != "F",
        "fibrillation": raw.RATRIAL.map({"N": 0, "Y": 1}),
        "dead14": raw.ID14,
        "died": raw.DIED * (raw.TD <= LAST_DAY),
        "days": raw.TD.clip(0, LAST_DAY),
        "outcome": outcome,
        "poor_outcome": (outcome <= 2).where(outcome.notna()),
        "is_italian": raw.COUNTRY == "ITAL",
    }
    return pd.DataFrame(columns).astype(float)


def list_arm_sizes(results: dict[str, Any], shown: dict[str, Any]) -> list[list[float]]:
    """Return the sizes of both arms as the paper shows them, then as each of three releases gave them."""
    effect = results["effect"].overall
    return [
        *([row["value"] for row in each["baseline"].rows[1:3]] for each in (shown, results)),
        [effect["n_reference"], effect["n_treated"]],
        [group["n"] for group in results["curves"].groups],
    ]


def compare_results(results: dict[str, Any], frame: pd.DataFrame) -> Iterator[Comparison]:
    yield from compare_baseline(results["baseline"], frame)
    yield from compare_effect(results["effect"], frame)
    yield from compare_model("Adjusted odds ratio", results["adjusted"], "logistic")
    yield from compare_model("Ordinal shift, odds ratio", results["shift"], "ordinal")
    yield from compare_curves(results["curves"], frame)
    yield from compare_model("Adjusted hazard ratio", results["hazards"], "cox")
    yield from compare_model("Prognostic odds ratio", results["prognosis"], "logistic", TRAINING_CONDITION)
    yield from compare_validation(results["validation"], frame)


def read_estimate(rows: list[dict[str, Any]], name: str, **keys: object) -> Estimate:
    row = [row for row in rows if keys.items() <= row.items()][-1]
    values = (row[name + suffix] for suffix in ("", "_low", "_high"))
    return Estimate(*(np.nan if value is None else value for value in values))


def build_normal_estimate(value: float, stderr: float, *, is_ratio: bool = False) -> Estimate:
    values = value + NORMAL_CRITICAL_VALUE * stderr * np.array([0, -1, 1])
    return Estimate(*(np.exp(values) if is_ratio else values).tolist())


def compare_baseline(result: Any, frame: pd.DataFrame) -> Iterator[Comparison]:
    for name, level in BASELINE_LEVELS.items():
        control, treated = (frame[name][frame.aspirin == arm].dropna() for arm in (0, 1))
        statistic, scale = ("mean", 1) if level is None else ("percent", 100)
        label = f"Table 1, {name}" + (f" = {level}" if level else "")
        for group, values in (("N", control), ("Y", treated)):
            yield Comparison(
                f"{label}: {statistic}, {'aspirin' if group == 'Y' else 'no aspirin'}",
                read_estimate(
                    result.rows, "value", variable=name, level=level, statistic=statistic, group=group
                ),
                build_normal_estimate(scale * values.mean(), scale * values.sem()),
            )
        stddev = np.sqrt((control.var() + treated.var()) / 2)
        yield Comparison(
            f"{label}: standardised difference",
            read_estimate(result.rows, "value", variable=name, level=level, statistic="smd"),
            build_normal_estimate(
                (treated.mean() - control.mean()) / stddev, np.hypot(treated.sem(), control.sem()) / stddev
            ),
        )


def compare_effect(result: Any, frame: pd.DataFrame) -> Iterator[Comparison]:
    def build_table(rows: pd.DataFrame) -> Any:
        return sm.stats.Table2x2(pd.crosstab(rows.aspirin, rows.dead14).to_numpy()[::-1, ::-1])

    def read_measure(measure: str, subgroup: str | None = None, level: object = None) -> Estimate:
        return read_estimate(result.rows, "estimate", measure=measure, subgroup=subgroup, level=level)

    control, treated = (frame.dead14[frame.aspirin == arm] for arm in (0, 1))
    difference = build_normal_estimate(
        treated.mean() - control.mean(), np.hypot(treated.sem(), control.sem())
    )
    table = build_table(frame)
    label = "Death within 14 days"
    yield Comparison(f"{label}: risk difference", read_measure("risk_difference"), difference)
    risk_ratio = Estimate(table.riskratio, *table.riskratio_confint())
    yield Comparison(f"{label}: risk ratio", read_measure("risk_ratio"), risk_ratio, True)
    odds_ratio = Estimate(table.oddsratio, *table.oddsratio_confint())
    yield Comparison(f"{label}: odds ratio", read_measure("odds_ratio"), odds_ratio, True)
    for name, levels in SUBGROUP_LEVELS.items():
        for code, level in enumerate(levels):
            table = build_table(frame[frame[name] == code])
            odds_ratio = Estimate(table.oddsratio, *table.oddsratio_confint())
            yield Comparison(
                f"{label}: odds ratio, {name} = {level}",
                read_measure("odds_ratio", name, level),
                odds_ratio,
                True,
            )


@functools.cache
def fit_pooled_model(family: str, target: str, names: tuple[str, ...], condition: str | None = None) -> Any:
    """Fit statsmodels' model to the rows that have the outcome. A missing feature takes its mean."""
    rows = load_pooled_rows().query(condition) if condition else load_pooled_rows()
    rows = rows.dropna(subset=[target, *(["days"] if family == "cox" else [])])
    features = rows[list(names)].fillna(rows.mean())
    if family == "cox":
        return sm.PHReg(rows.days, features, rows[target], ties="efron").fit()
    if family == "ordinal":
        return OrderedModel(rows[target], features, distr="logit").fit(method="bfgs", disp=False)
    return sm.Logit(rows[target], sm.add_constant(features, prepend=False)).fit(disp=False)


def compare_model(label: str, result: Any, family: str, condition: str | None = None) -> Iterator[Comparison]:
    terms = [row["term"] for row in result.rows if row["term"] in TERM_COLUMNS]
    names = tuple(TERM_COLUMNS[term] for term in terms)
    pooled = fit_pooled_model(family, result.fitted.target, names, condition)
    for term, coefficient, stderr in zip(terms, pooled.params, pooled.bse, strict=False):
        private = read_estimate(result.rows, "hazard_ratio" if family == "cox" else "odds_ratio", term=term)
        yield Comparison(
            f"{label}: {term}", private, build_normal_estimate(coefficient, stderr, is_ratio=True), True
        )


def compare_curves(result: Any, frame: pd.DataFrame) -> Iterator[Comparison]:
    rows = frame.dropna(subset="days")
    for arm, (group, name) in enumerate((("N", "no aspirin"), ("Y", "aspirin"))):
        curve = sm.SurvfuncRight(rows.days[rows.aspirin == arm], rows.died[rows.aspirin == arm])
        yield Comparison(
            f"Survival at {LAST_DAY} days, {name}",
            read_estimate(result.rows, "survival", aspirin=group),
            build_normal_estimate(curve.surv_prob[-1], curve.surv_prob_se[-1]),
        )
    pooled = fit_pooled_model("cox", "died", ("aspirin",))
    yield Comparison(
        "Unadjusted hazard ratio",
        read_estimate(result.groups, "hazard_ratio", aspirin="Y"),
        build_normal_estimate(pooled.params[0], pooled.bse[0], is_ratio=True),
        True,
    )


def compare_validation(result: Any, frame: pd.DataFrame) -> Iterator[Comparison]:
    """Compare with the validation of a non-private model. The AUC has DeLong's standard error."""
    names = ["age", "sex", "consciousness"]
    rows = frame.dropna(subset="poor_outcome")
    test_rows = rows.query("is_italian == 1")
    model = fit_pooled_model("logistic", "poor_outcome", tuple(names), TRAINING_CONDITION)
    risks = model.predict(sm.add_constant(test_rows[names], prepend=False)).to_numpy()
    is_positive = test_rows.poor_outcome.to_numpy() == 1
    ranks = stats.rankdata(risks)
    positive, negative = (
        (ranks[mask] - stats.rankdata(risks[mask])) / (~mask).sum() for mask in (is_positive, ~is_positive)
    )
    squared_errors = (risks - is_positive) ** 2
    slope = sm.Logit(is_positive, sm.add_constant(special.logit(risks))).fit(disp=False)
    for metric, value, stderr in (
        ("auc", positive.mean(), np.hypot(stats.sem(positive), stats.sem(negative))),
        ("brier_score", squared_errors.mean(), stats.sem(squared_errors)),
        ("calibration_slope", slope.params[1], slope.bse[1]),
    ):
        private = read_estimate(result.rows, "value", metric=metric)
        yield Comparison(f"Validation in Italy: {metric}", private, build_normal_estimate(value, stderr))
