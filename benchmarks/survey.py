"""Survey speed and error against pure-ldp and multi-freq-ldpy, and the accuracy gained by shuffling and blending."""

import math
import tracemalloc
from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.harness import BENCHMARK_DIRECTORY, Row, measure_cpu_seconds, run_peer
from veilsum.accounting import shuffled_epsilon
from veilsum.survey import Key, Survey, SurveyEstimate, blend, curate

MILLION = 10**6
PEER_REQUIREMENTS = ["pure-ldp==1.2.0", "multi-freq-ldpy==0.2.5", "scikit-learn", "statsmodels", "xxhash<4"]


def run() -> Iterator[Row]:
    # The error of 16 counts needs many trials, so the peers run smaller trials and their results are scaled up.
    yield from _measure_local_model(16, trial_count=150, peer_report_count=50_000, peer_trial_count=40)
    yield from _measure_local_model(1024, trial_count=5, peer_report_count=MILLION, peer_trial_count=1)
    yield from _measure_shuffle_model()
    yield from _measure_encryption()
    yield from _measure_hybrid_model()
    for value_count in None, 16:
        seconds = measure_cpu_seconds(partial(shuffled_epsilon, 1, MILLION, 1e-6, value_count), 2)
        yield Row(f"shuffled_epsilon, 1M reports, values = {value_count}", f"{seconds:.3f} s")


def _measure_local_model(
    value_count: int, trial_count: int, peer_report_count: int, peer_trial_count: int
) -> Iterator[Row]:
    script = BENCHMARK_DIRECTORY / "peers" / "ldp_frequencies.py"
    peer_results = run_peer(
        "ldp", PEER_REQUIREMENTS, script, value_count, peer_report_count, peer_trial_count
    )
    survey = Survey(values=range(value_count), epsilon=1.0)
    answers = _sample_zipf_answers(value_count)
    label = f"1M answers, {value_count:,} values, ε = 1"
    rmse = _measure_rmse(survey, answers, trial_count)
    array_seconds = measure_cpu_seconds(lambda: _run_survey(survey, answers).rows)
    list_seconds = measure_cpu_seconds(partial(_run_survey, survey, answers.tolist()))
    consistent_rmse = _measure_rmse(survey, answers, trial_count, consistent=True)
    for peer_name, peer_result in peer_results.items():
        peer_seconds = peer_result["seconds"] * MILLION
        yield Row(
            label,
            f"{array_seconds:.3f} s ({list_seconds:.3f} s from a list), RMSE {rmse:,.0f} "
            f"(consistent {consistent_rmse:,.0f})",
            f"{peer_name}: {peer_seconds:.2f} s, RMSE {math.sqrt(peer_result['error'] * MILLION):,.0f}",
            f"{peer_seconds / array_seconds:.0f}x",
        )
    theoretical_rmse = math.sqrt(MILLION * (4 * math.e / (math.e - 1) ** 2 + 1 / value_count))
    yield Row(
        label,
        f"RMSE {rmse:,.0f}",
        f"theory of unary encoding: {theoretical_rmse:,.0f}",
        f"{rmse / theoretical_rmse:.3f}",
    )
    tracemalloc.start()
    _run_survey(survey, answers)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    yield Row(label, f"{peak_bytes / 1e6:.0f} MB at most")


def _measure_shuffle_model() -> Iterator[Row]:
    answers = _sample_zipf_answers(16)
    survey = Survey(range(16), 1, delta=1e-6, devices=MILLION)
    shuffled_rmse = _measure_rmse(survey, answers, 20)
    local_rmse = _measure_rmse(Survey(range(16), 1), answers, 20)
    yield Row(
        f"1M devices shuffled, 16 values, central ε = 1, local ε = {survey.local_epsilon:g}",
        f"RMSE {shuffled_rmse:.1f}",
        f"local: {local_rmse:,.0f}",
        f"{local_rmse / shuffled_rmse:.0f}x",
    )


def _measure_encryption() -> Iterator[Row]:
    device_count = 2000
    shuffler_key = Key.generate()
    analyser_key = Key.generate()
    survey = Survey(
        range(16),
        1,
        delta=1e-6,
        devices=device_count,
        shuffler=shuffler_key.public,
        analyser=analyser_key.public,
    )
    steps = {
        "device": survey.randomize,
        "shuffler": partial(survey.shuffle, key=shuffler_key),
        "analyser": partial(survey.estimate, key=analyser_key),
    }
    step_outputs: list = [_sample_zipf_answers(16, device_count)]
    for role, step in steps.items():
        seconds = measure_cpu_seconds(
            lambda step=step: step_outputs.append(step(step_outputs[-1])), repeats=1
        )
        yield Row(f"one sealed report, at the {role}", f"{seconds / device_count * 1e6:.0f} µs")


def _measure_hybrid_model() -> Iterator[Row]:
    person_count = 50_000
    survey = Survey(range(16), 1)
    for opt_in_count in 50, 500, 5000, 25_000:
        squared_errors = []
        for _ in range(200):
            answers = _sample_zipf_answers(16, person_count)
            curated = curate(answers[:opt_in_count], 1, values=range(16))
            local = _run_survey(survey, answers[opt_in_count:])
            scaled_counts = [
                np.multiply(estimate.columns["count"], person_count / estimate.reports)
                for estimate in (blend(curated, local), curated, local)
            ]
            squared_errors.append(np.mean(np.square(scaled_counts - np.bincount(answers)), axis=1))
        blended_rmse, curator_rmse, local_rmse = np.sqrt(np.mean(squared_errors, axis=0))
        yield Row(
            f"hybrid, {opt_in_count:,} of {person_count:,} opt in",
            f"RMSE {blended_rmse:.1f}",
            f"curator {curator_rmse:.1f}, local {local_rmse:.1f}",
            f"{min(curator_rmse, local_rmse) / blended_rmse:.2f}x",
        )


def _sample_zipf_answers(value_count: int, person_count: int = MILLION) -> np.ndarray:
    weights = 1 / np.arange(1, value_count + 1)
    return np.random.default_rng().choice(value_count, person_count, p=weights / weights.sum())


def _run_survey(survey: Survey, answers: object, consistent: bool = False) -> SurveyEstimate:
    reports = survey.randomize(answers)
    if survey.config.is_shuffled:
        reports = survey.shuffle(reports)
    return survey.estimate(reports, consistent=consistent)


def _measure_rmse(survey: Survey, answers: np.ndarray, trial_count: int, consistent: bool = False) -> float:
    true_counts = np.bincount(answers)
    errors = [
        _run_survey(survey, answers, consistent).columns["count"] - true_counts for _ in range(trial_count)
    ]
    return math.sqrt(np.mean(np.square(errors)))
