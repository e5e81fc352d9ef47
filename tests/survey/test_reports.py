"""Report files: invalid reports are counted and ignored, and stored reports keep their meaning."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.studies import HUGE_EPSILON
from veilsum.errors import InputError
from veilsum.survey import Survey

HEADER_BYTES = 20
ID_BYTES = 8
SURVEY = Survey(range(5), HUGE_EPSILON, name="five")
REPORTS = SURVEY.randomize([0, 1, 1, 4])


def test_reports_are_accepted_singly_or_concatenated():
    expected_rows = SURVEY.estimate(REPORTS).rows
    for reports in bytes(REPORTS), list(REPORTS), b"".join(REPORTS), [REPORTS[:1], bytes(REPORTS[1:])]:
        assert SURVEY.estimate(reports).rows == expected_rows


def test_invalid_reports_are_counted_by_reason():
    foreign_reports = Survey(range(5), HUGE_EPSILON, name="another").randomize([2, 2])
    new_report = SURVEY.randomize([3])[0]
    invalid_reports = [
        b"",
        b"junk",
        None,
        new_report[:-1],
        REPORTS[0],
        foreign_reports,
        new_report[:-1] + b"\x05",
        b"VSRP\x02" + new_report[5:],
    ]
    estimate = SURVEY.estimate([REPORTS, *invalid_reports])
    assert estimate.rows == SURVEY.estimate(REPORTS).rows
    assert estimate.left_out == {
        "malformed": 4,
        "duplicate": 1,
        "for another survey": 2,
        "out of domain": 1,
        "in another format": 1,
    }
    assert "4 malformed" in " ".join(estimate.caption())


def test_report_of_wrong_length_is_left_out():
    new_report = SURVEY.randomize([3])[0]
    estimate = SURVEY.estimate(REPORTS + [new_report + b"\n", new_report[:17] + b"\1" + new_report[18:]])  # noqa: RUF005
    assert (estimate.reports, estimate.left_out) == (4, {"malformed": 2})


def test_corrupted_copy_does_not_displace_original():
    estimate = SURVEY.estimate([REPORTS[0][:-1] + b"\x09"] + REPORTS)  # noqa: RUF005
    assert (estimate.rows, estimate.left_out) == (SURVEY.estimate(REPORTS).rows, {"out of domain": 1})


def test_parser_resumes_after_corrupt_region():
    estimate = SURVEY.estimate(b"junk" + bytes(REPORTS[:2])[:-1] + REPORTS[2] + b"more junk" + REPORTS[3])
    assert (estimate.reports, estimate.left_out) == (3, {"malformed": 3})


def test_payload_that_resembles_header_does_not_truncate_block():
    survey = Survey(range(256), 1, method="unary")
    content = bytearray(bytes(survey.randomize([0, 1, 2])))
    content[HEADER_BYTES + ID_BYTES : 2 * HEADER_BYTES + ID_BYTES] = content[:HEADER_BYTES]
    assert survey.estimate(content).reports == 3


@pytest.mark.parametrize(
    "arguments",
    [{"values": range(5), "method": "unary"}, {"values": range(5), "method": "hadamard"},
     {"bounds": [(0, 1)] * 3}, {"size": 4, "norm": 1}],
    ids=["unary", "hadamard", "numbers", "vector"],
)  # fmt: skip
def test_out_of_domain_payload_is_left_out(arguments):
    survey = Survey(epsilon=1, **arguments)
    answers = [0, 0] if "values" in arguments else np.zeros((2, arguments.get("size", 3)))
    valid_report, second_report = survey.randomize(answers)
    invalid_report = second_report[: HEADER_BYTES + ID_BYTES].ljust(len(second_report), b"\x7f")
    estimate = survey.estimate([valid_report, invalid_report])
    assert (estimate.reports, estimate.left_out) == (1, {"out of domain": 1})


@settings(max_examples=200)
@given(
    st.lists(st.binary(max_size=12) | st.integers(0, 60).map(lambda size: bytes(REPORTS)[:size]), max_size=6)
)
def test_arbitrary_bytes_never_raise(fragments):
    estimate = SURVEY.estimate([REPORTS, b"".join(fragments)])
    assert estimate.reports >= 4
    assert all(math.isfinite(row["count"]) for row in estimate.rows)


def test_error_for_no_valid_reports_gives_reasons():
    with pytest.raises(InputError, match="4 for another survey"):
        Survey(range(5), 2, name="five").estimate(REPORTS)
    with pytest.raises(InputError, match="no reports"):
        SURVEY.estimate(SURVEY.randomize([]))


# For each survey file: a report file in hexadecimal, and its estimates.
FORMAT_1_SAMPLES = {
    'epsilon = 1\nvalues = [1, 2, 3]\nmethod = "response"': (
        "5653525001007709d48743183289129602000000094d42e67725332e01874ab09fd1acb22e00",
        [1.582, 1.582, -1.164],
    ),
    'epsilon = 1\nvalues = [1, 2, 3]\nmethod = "unary"': (
        "565352500100ab6f65c923b6e943446302000000b27dd0086bb1de21804fb220163469c19780",
        [6.328, -2.328, -2.328],
    ),
    'epsilon = 1\nvalues = [1, 2, 3]\nmethod = "hadamard"': (
        "565352500100cee2a44b492fb563c56a02000000e4e859666d46f4290202b56a2a2ad5348f600701",
        [2.219, 2.219, 2.219],
    ),
    "epsilon = 1\nbounds = [[0, 1], [0, 9]]": (
        "5653525001008306206371a8406a6fc102000000dc4b9e5e6ebf77f30100000b57706a673825b6e70000",
        [1.87, 4.5],
    ),
    "epsilon = 1\nsize = 2\nnorm = 1": (
        "56535250010027ad24c673c903d9058d010000004f9c2c98d902071c097f",
        [0.231, 3.263],
    ),
}


@pytest.mark.parametrize("text", FORMAT_1_SAMPLES)
def test_format_1_reports_give_stored_estimates(tmp_path, text):
    (tmp_path / "survey.toml").write_text(f"format = 1\n{text}")
    content, expected_estimates = FORMAT_1_SAMPLES[text]
    estimate = Survey.load(tmp_path / "survey.toml").estimate(bytes.fromhex(content))
    assert [row.get("count", row.get("mean")) for row in estimate.rows] == pytest.approx(
        expected_estimates, abs=1e-3
    )
