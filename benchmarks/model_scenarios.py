"""Regression problems with known coefficients, and their non-private fits by statsmodels."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import statsmodels.api as sm
from statsmodels.miscmodels.ordinal_model import OrderedModel

FIVE_COUNTRIES = ["UK", "ITAL", "SWIT", "POLA", "NETH"]
COEFFICIENTS = {"arm = 1": -0.3, "age": 0.04, "marker": 0.2, "stage = 1": 0.4, "stage = 2": 0.0}
FEATURE_COLUMNS = {
    "arm": {"values": [0, 1]},
    "age": {"min": 0, "max": 120},
    "marker": {"min": -10, "max": 30},
    "stage": {"values": [0, 1, 2]},
}
OUTCOME_COLUMNS = {
    "logistic": {"y": {"values": [0, 1]}},
    "linear": {"y": {"min": -50, "max": 50}},
    "poisson": {"y": {"min": 0, "max": 500}, "years": {"min": 0, "max": 5}},
    "ordinal": {"y": {"values": [0, 1, 2, 3]}},
    "cox": {"y": {"values": [0, 1]}, "months": {"min": 0, "max": 120}},
}
OUTCOME_KEYS = {"poisson": {"target": "y", "exposure": "years"}, "cox": {"time": "months", "event": "y"}}


class Scenario(NamedTuple):
    """A model's declarations and keys, and its table. `draw_rows` returns a new sample from the population."""

    columns: dict
    keys: dict
    frame: pd.DataFrame
    draw_rows: Callable[[np.random.Generator], pd.DataFrame]
    true_coefficients: dict[str, float] | None = None

    def fit_pooled(self, frame: pd.DataFrame | None = None) -> pd.DataFrame:
        """Return statsmodels' coefficient and standard error for each term, on the complete rows.

        Linear and Poisson models get robust standard errors, because theirs are otherwise far too small on real data.
        """
        keys = self.keys
        names = [keys[key] for key in ("target", "time", "event", "strata", "exposure") if key in keys]
        frame = (self.frame if frame is None else frame)[[*keys["features"], *names]].dropna()
        design = {}
        for name in keys["features"]:
            column = self.columns[name]
            if "values" in column:
                design |= {f"{name} = {value}": frame[name] == value for value in column["values"][1:]}
            else:
                design[name] = frame[name].clip(column["min"], column["max"])
        x = pd.DataFrame(design).astype(float)
        if keys["model"] not in ("cox", "ordinal"):
            x = x.assign(intercept=1.0)
        with warnings.catch_warnings(action="ignore"):
            fit = _fit_statsmodels(keys, frame, x)
        size = x.shape[1]
        return pd.DataFrame(
            {"coefficient": np.array(fit.params)[:size], "stderr": np.array(fit.bse)[:size]}, x.columns
        )


def _fit_statsmodels(keys: dict, frame: pd.DataFrame, x: pd.DataFrame):
    if keys["model"] == "cox":
        strata = frame[keys["strata"]].to_numpy() if "strata" in keys else None
        return sm.PHReg(
            frame[keys["time"]], x, frame[keys["event"]].to_numpy(), strata=strata, ties="efron"
        ).fit()
    y = frame[keys["target"]].astype(float)
    match keys["model"]:
        case "logistic":
            return sm.Logit(y, x).fit(disp=0)
        case "linear":
            return sm.OLS(y, x).fit(cov_type="HC1")
        case "poisson":
            exposure = frame[keys["exposure"]] if "exposure" in keys else None
            return sm.GLM(y, x, sm.families.Poisson(), exposure=exposure).fit(cov_type="HC0")
    return OrderedModel(y, x, distr="logit").fit(method="lbfgs", maxiter=500, pgtol=1e-8, factr=10, disp=0)


def simulate_scenario(
    model: str, row_count: int, *, is_skewed: bool = False, is_rare: bool = False, missing_fraction: float = 0
) -> Scenario:
    """Return a randomized arm and three prognostic features. The marker is correlated with age at about 0.7.

    If `is_skewed` is true, the marker is log-normal, errors are skewed and heteroscedastic, and counts overdispersed.
    """

    def draw_rows(rng: np.random.Generator) -> pd.DataFrame:
        age_score, marker = rng.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], row_count).T
        marker = np.exp(0.7 * marker) - 1.3 if is_skewed else 3 * marker if missing_fraction else marker
        frame = pd.DataFrame(
            {"arm": rng.integers(2, size=row_count), "age": 60 + 10 * age_score, "marker": marker}
        )
        frame["stage"] = rng.choice(3, row_count, p=[0.5, 0.3, 0.2])
        scores = -0.3 * frame.arm + 0.04 * (frame.age - 60) + 0.2 * frame.marker + 0.4 * (frame.stage == 1)
        outcomes = _draw_outcomes(model, scores.to_numpy(), frame.arm.to_numpy(), rng, is_skewed, is_rare)
        return frame.assign(**outcomes, marker=frame.marker.mask(rng.random(row_count) < missing_fraction))

    keys = {"model": model, "features": list(FEATURE_COLUMNS), **OUTCOME_KEYS.get(model, {"target": "y"})}
    columns = FEATURE_COLUMNS | OUTCOME_COLUMNS[model]
    return Scenario(columns, keys, draw_rows(np.random.default_rng(0)), draw_rows, COEFFICIENTS)


def _draw_outcomes(
    model: str, scores: np.ndarray, arms: np.ndarray, rng: np.random.Generator, is_skewed: bool, is_rare: bool
) -> dict[str, np.ndarray]:
    size = len(scores)
    match model:
        case "logistic":
            return {"y": (scores + rng.logistic(size=size) > (3.6 if is_rare else 1.2)).astype(int)}
        case "linear":
            errors = (rng.exponential(size=size) - 1) * (1 + arms) if is_skewed else rng.normal(size=size)
            return {"y": scores + errors}
        case "poisson":
            years = rng.uniform(0.5, 2, size)
            frailties = rng.gamma(2, 0.5, size) if is_skewed else 1
            return {
                "y": rng.poisson(years * frailties * np.exp(scores) * (0.03 if is_rare else 1)),
                "years": years,
            }
        case "ordinal":
            thresholds = [2, 3, 4] if is_rare else [-1, 0.3, 1.5]
            return {"y": np.searchsorted(thresholds, scores + rng.logistic(size=size))}
    event_times = (2500 if is_rare else 120) * (rng.exponential(size=size) / np.exp(scores)) ** 1.25
    censoring_times = rng.uniform(12, 60, size)
    return {
        "y": (event_times <= censoring_times).astype(int),
        "months": np.minimum(event_times, censoring_times),
    }


def _resample(columns: dict, frame: pd.DataFrame, row_count: int | None = None, **keys: object) -> Scenario:
    """Treat `frame` as the population. No model is correct for it, so its pooled fit defines the coefficients."""
    frame = frame.reset_index(drop=True)
    return Scenario(
        columns, keys, frame, lambda rng: frame.iloc[rng.integers(len(frame), size=row_count or len(frame))]
    )


def load_real_scenarios(data_directory: Path) -> dict[str, Scenario]:
    """Return models of the International Stroke Trial, METABRIC, Adult and the RAND Health Insurance Experiment."""
    scenarios = _load_stroke_scenarios(data_directory)

    table = pd.read_csv(data_directory / "metabric/brca_metabric_clinical_data.tsv", sep="\t")
    names = {
        "Age at Diagnosis": "age",
        "Tumor Size": "size",
        "Lymph nodes examined positive": "nodes",
        "Neoplasm Histologic Grade": "grade",
        "ER Status": "er",
        "Overall Survival (Months)": "months",
        "Cohort": "cohort",
    }
    frame = (
        table[list(names)].rename(columns=names).assign(died=table["Overall Survival Status"].str[0]).dropna()
    )
    frame = frame.astype({"died": int, "cohort": int})
    bounds = {"age": (20, 100), "size": (0, 100), "nodes": (0, 20), "grade": (1, 3), "months": (0, 360)}
    columns = _declare(bounds, er=["Negative", "Positive"], died=[0, 1], cohort=[1, 2, 3, 4, 5])
    keys = {
        "model": "cox",
        "time": "months",
        "event": "died",
        "features": ["age", "size", "nodes", "grade", "er"],
    }
    scenarios["METABRIC, Cox"] = _resample(columns, frame, **keys)
    scenarios["METABRIC, Cox by cohort"] = _resample(columns, frame, **keys, strata="cohort")

    table = pd.read_csv(data_directory / "adult/adult.data", header=None, skipinitialspace=True)
    names = {0: "age", 4: "education", 12: "hours", 10: "gain", 9: "sex"}
    frame = table[list(names)].rename(columns=names).assign(rich=table[14].str.startswith(">").astype(int))
    frame["gain"] = frame.gain.clip(upper=20_000)
    bounds = {"age": (17, 90), "education": (1, 16), "hours": (1, 99), "gain": (0, 20_000)}
    columns = _declare(bounds, sex=["Female", "Male"], rich=[0, 1])
    features = ["age", "education", "gain", "sex"]
    scenarios["Adult, logistic"] = _resample(
        columns, frame, 10_000, model="logistic", target="rich", features=features
    )
    scenarios["Adult, linear"] = _resample(
        columns, frame, 10_000, model="linear", target="hours", features=features
    )

    frame = sm.datasets.randhie.load_pandas().data
    bounds = {"mdvis": (0, 80), "lncoins": (0, 5), "disea": (0, 60), "physlm": (0, 1)}
    columns = _declare(bounds, idp=[0, 1], hlthg=[0, 1])
    features = ["lncoins", "idp", "physlm", "disea", "hlthg"]
    scenarios["RAND, Poisson"] = _resample(columns, frame, model="poisson", target="mdvis", features=features)
    return scenarios


def _load_stroke_scenarios(data_directory: Path) -> dict[str, Scenario]:
    frame = pd.read_csv(data_directory / "ist/ist.csv")
    frame = frame[frame.COUNTRY.isin(FIVE_COUNTRIES)]
    frame = frame.assign(OCCODE=frame.OCCODE.where(frame.OCCODE.between(1, 4)), TD=frame.TD.clip(0.5, 180))
    frame["DIED"] *= frame.TD < 180
    columns = _declare(
        {"AGE": (16, 100), "RSBP": (70, 300), "TD": (0, 180)},
        RXASP=["N", "Y"],
        SEX=["F", "M"],
        RCONSC=["F", "D", "U"],
        RATRIAL=["N", "Y"],
        ID14=[0, 1],
        DIED=[0, 1],
        OCCODE=[1, 2, 3, 4],
        COUNTRY=FIVE_COUNTRIES,
    )
    adjusted = ["RXASP", "AGE", "SEX", "RSBP", "RCONSC", "RATRIAL"]
    features = ["RXASP", "AGE", "SEX", "RSBP", "RCONSC"]
    survival = {"model": "cox", "time": "TD", "event": "DIED", "features": features}
    followed = frame.dropna(subset=["TD", "DIED"])
    return {
        "IST, logistic": _resample(columns, frame, model="logistic", target="ID14", features=adjusted),
        "IST, categorical": _resample(
            columns, frame, model="logistic", target="ID14", features=["RXASP", "SEX", "RCONSC"]
        ),
        "IST, ordinal": _resample(columns, frame, model="ordinal", target="OCCODE", features=features),
        "IST, Poisson": _resample(
            columns, followed, model="poisson", target="DIED", exposure="TD", features=features
        ),
        "IST, Cox": _resample(columns, followed, **survival),
        "IST, Cox by country": _resample(columns, followed, **survival, strata="COUNTRY"),
    }


def _declare(bounds: dict[str, tuple[float, float]], **values: list) -> dict:
    numeric = {name: {"min": low, "max": high} for name, (low, high) in bounds.items()}
    return numeric | {name: {"values": levels} for name, levels in values.items()}
