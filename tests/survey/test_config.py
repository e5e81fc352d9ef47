"""Survey files, and the validation of a survey's arguments."""

import math

import numpy as np
import pytest

from veilsum.errors import InputError
from veilsum.survey import Key, Survey

SHUFFLED = {"devices": 1000, "delta": 1e-6}
PUBLIC_KEY = Key.generate().public


@pytest.mark.parametrize(
    "arguments",
    [
        {"values": ['"\\\n\x7f', "名", "😀", 2.5, True, 7], "other": True, "name": "odd"},
        {"values": np.arange(3), "devices": np.int64(5000), "delta": 1e-7, "crowd": 9, "batch": 6000},
        {"bounds": np.array([0, 1e20])},
        {"size": 3, "norm": 2, "devices": 5e3, "delta": 1e-7, "local_epsilon": 2},
    ],
)
def test_saved_survey_has_same_fingerprint(tmp_path, arguments):
    survey = Survey(epsilon=0.7, **arguments)
    survey.save(tmp_path / "survey.toml")
    assert Survey.load(tmp_path / "survey.toml").config.fingerprint == survey.config.fingerprint


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("format = 2", "Upgrade"),
        ("epsilon = 1\nvalue = [1, 2]", "Did you mean 'values'"),
        ("= 1", "not valid TOML"),
    ],
)
def test_invalid_survey_file_is_rejected(tmp_path, text, expected_message):
    (tmp_path / "survey.toml").write_text(text)
    with pytest.raises(InputError, match=expected_message):
        Survey.load(tmp_path / "survey.toml")


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"epsilon": math.nan}, "epsilon"),
        ({"epsilon": None}, "epsilon"),
        ({"values": [1]}, "from 2"),
        ({"values": range(10**15)}, "from 2"),
        ({"values": "abc"}, "values"),
        ({"values": {"a", "b"}}, "order"),
        ({"values": ["a", " A"]}, "twice"),
        ({"values": [1, math.nan]}, "finite"),
        ({"values": None}, "exactly one answer domain"),
        ({"bounds": (0, 1)}, "exactly one answer domain"),
        ({"values": None, "bounds": (1, 0)}, "larger"),
        ({"values": None, "bounds": (0, math.inf)}, "finite"),
        ({"values": None, "size": 3, "norm": math.nan}, "norm"),
        ({"method": "rappor"}, "no choice"),
        ({"crowd": 5}, "Set devices"),
        ({"devices": 1000}, "needs a delta"),
        (SHUFFLED | {"devices": 0}, "devices must"),
        (SHUFFLED | {"batch": 999}, "batch must"),
        (SHUFFLED | {"local_epsilon": 9}, "at most"),
        (SHUFFLED | {"crowd": 5, "method": "unary"}, "crowd requires"),
        (SHUFFLED | {"shuffler": PUBLIC_KEY}, "two different public keys"),
        (SHUFFLED | {"shuffler": PUBLIC_KEY, "analyser": PUBLIC_KEY}, "two different public keys"),
        (SHUFFLED | {"shuffler": PUBLIC_KEY, "analyser": "x25519:" + "0" * 64}, "not a survey's public key"),
    ],
)
def test_invalid_arguments_are_rejected(overrides, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Survey(**{"values": range(4), "epsilon": 1} | overrides)
