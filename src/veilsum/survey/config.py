"""A survey's public description and file format, and what follows from them: domain, randomizer and local ε."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from veilsum.accounting.budget import PrivacyCost, format_decimal
from veilsum.accounting.shuffle import MAX_REPORTS, calibrate_local_epsilon, compute_shuffled_delta
from veilsum.config import validation
from veilsum.errors import InputError
from veilsum.survey.domains import (
    MAX_VALUES,
    AnswerDomain,
    AnswerValue,
    BallDomain,
    BoxDomain,
    CategoricalDomain,
    unwrap_scalar,
)
from veilsum.survey.frequency_oracles import HadamardResponse, RandomizedResponse, UnaryEncoding
from veilsum.survey.mean_oracles import HybridPiecewiseMechanism, PrivUnit
from veilsum.survey.randomizer import FrequencyMethod, Randomizer

SURVEY_FORMAT_VERSION = 1
MAX_FILE_BYTES = 2**26
MAX_UNARY_VALUES = 2**14
PUBLIC_KEY_PREFIX = "x25519:"

# Beyond this, Hadamard response is as accurate to within a few percent, and its payload is much shorter.
_MAX_DEFAULT_UNARY_VALUES = 64
_INTEGER_KEYS = ("size", "devices", "batch", "crowd")
_SHUFFLE_KEYS = ("local_epsilon", "batch", "crowd", "shuffler", "analyser")

type _AnyFrequencyOracle = RandomizedResponse | UnaryEncoding | HadamardResponse


class SurveyDescription(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The stored format of a survey. Its keys are the arguments of `Survey`."""

    name: str = ""
    values: tuple[AnswerValue, ...] | None = None
    other: bool = False
    bounds: tuple[tuple[float, float], ...] | None = None
    size: int | None = None
    norm: float | None = None
    method: FrequencyMethod | None = None
    epsilon: Decimal
    delta: Decimal = Decimal(0)
    devices: int | None = None
    local_epsilon: Decimal | None = None
    batch: int | None = None
    crowd: int | None = None
    shuffler: str | None = None
    analyser: str | None = None


class SurveyConfig(msgspec.Struct, frozen=True):
    """A validated survey."""

    description: (
        SurveyDescription  # with every default resolved, so that a later version makes the same choices
    )
    domain: AnswerDomain
    randomizer: Randomizer
    fingerprint: bytes  # the SHA-256 digest that binds reports to this survey

    @property
    def cost(self) -> PrivacyCost:
        """The stated guarantee, which is the central one for a shuffled survey."""
        return PrivacyCost(self.description.epsilon, self.description.delta)

    @property
    def local_cost(self) -> PrivacyCost:
        """The guarantee of one report by itself."""
        return PrivacyCost(self.description.local_epsilon or self.description.epsilon)

    @property
    def is_shuffled(self) -> bool:
        return self.description.devices is not None

    @property
    def is_dry_run(self) -> bool:
        """Whether the survey is shuffled but has no keys, so that its reports are not encrypted."""
        return self.is_shuffled and self.description.shuffler is None


def build_survey_config(arguments: Mapping[str, Any]) -> SurveyConfig:
    """Validate the `arguments` of `Survey`, and choose the randomizer and the local ε."""
    requested = _parse_description(arguments)
    domain = _build_domain(requested)
    randomizer, local_epsilon = _choose_randomizer(requested, domain)
    description = msgspec.structs.replace(
        requested,
        method=randomizer.method,
        delta=requested.delta if requested.devices else Decimal(0),
        local_epsilon=local_epsilon if requested.devices else None,
        batch=requested.batch or requested.devices,
    )
    hashed_fields = [SURVEY_FORMAT_VERSION, _description_to_table(description), randomizer.rounded_parameters]
    fingerprint = hashlib.sha256(json.dumps(hashed_fields, sort_keys=True).encode()).digest()
    return SurveyConfig(description, domain, randomizer, fingerprint)


def load_survey_config(path: Path) -> SurveyConfig:
    """Read and validate the survey file at `path`."""
    with validation.error_context(path.name):
        table = validation.read_toml(path, "survey", MAX_FILE_BYTES)
        version = table.pop("format", SURVEY_FORMAT_VERSION)
        if version != SURVEY_FORMAT_VERSION:
            raise InputError(
                f"The survey has format {version!r:.20}, but this version of veilsum reads format "
                f"{SURVEY_FORMAT_VERSION}. Upgrade veilsum."
            )
        return build_survey_config(table)


def format_description(description: SurveyDescription) -> str:
    """Return the text of the survey file for `description`."""
    table = {"format": SURVEY_FORMAT_VERSION, **_description_to_table(description)}
    # JSON strings, numbers and arrays are valid TOML, except that TOML forbids an unescaped DEL character.
    lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in table.items())
    return "".join(lines).replace("\x7f", "\\u007f")


def parse_recipient_key(text: str) -> X25519PublicKey:
    """Parse the public key of a shuffler or an analyser."""
    if isinstance(text, str) and re.fullmatch(f"{PUBLIC_KEY_PREFIX}[0-9a-f]{{64}}", text):
        with contextlib.suppress(ValueError):
            public_key = X25519PublicKey.from_public_bytes(
                bytes.fromhex(text.removeprefix(PUBLIC_KEY_PREFIX))
            )
            X25519PrivateKey.generate().exchange(
                public_key
            )  # rejects low-order points, which would hide nothing
            return public_key
    raise InputError(
        f"{text!r:.90} is not a survey's public key. Use the line that `veilsum survey keygen` prints."
    )


def _description_to_table(description: SurveyDescription) -> dict[str, Any]:
    """Return the fields that are set. Amounts become strings, which keeps them exact."""
    return {
        key: format_decimal(value) if isinstance(value, Decimal) else value
        for key, value in validation.get_encoded_fields(description).items()
        if value
    }


def _parse_description(arguments: Mapping[str, Any]) -> SurveyDescription:
    table = {key: _normalize_argument(key, value) for key, value in arguments.items() if value is not None}
    cost = PrivacyCost.from_amounts(table.get("epsilon"), table.get("delta", 0))
    table["epsilon"] = cost.epsilon
    table["delta"] = cost.delta
    if "local_epsilon" in table:
        table["local_epsilon"] = PrivacyCost.from_amounts(table["local_epsilon"]).epsilon
    description = validation.convert_table(table, SurveyDescription)
    _validate_shuffling(description)
    return description


def _normalize_argument(key: str, value: Any) -> Any:
    """Convert NumPy scalars and arbitrary iterables to the types that a TOML parser returns."""
    value = unwrap_scalar(value)
    if key in _INTEGER_KEYS and isinstance(value, float) and value.is_integer():
        return int(value)  # for example, devices=1e6
    if key not in ("values", "bounds") or isinstance(value, str | bytes) or not isinstance(value, Iterable):
        return value
    if isinstance(value, set | frozenset):
        raise InputError(f"{key} is a set, whose order differs between machines. Pass a list.")
    items = list(islice(value, MAX_VALUES + 1))
    if key == "values":
        return [unwrap_scalar(item) for item in items]
    pairs = items if items and isinstance(items[0], Iterable) else [items]
    return [_normalize_argument("values", pair) for pair in pairs]


def _validate_shuffling(description: SurveyDescription) -> None:
    fields = validation.get_encoded_fields(description)
    if description.devices is None:
        for key in _SHUFFLE_KEYS:
            if fields[key] is not None:
                raise InputError(
                    f"{key} applies only to a shuffled survey. Set devices, the minimum number of honest devices."
                )
        return
    for key, minimum in (("devices", 1), ("batch", description.devices), ("crowd", 1)):
        count = fields[key]
        if count is not None and not minimum <= count <= MAX_REPORTS:
            raise InputError(f"{key} must be from {minimum:,} to 10^10, not {count}.")
    if not description.delta:
        raise InputError("A shuffled survey needs a delta. Set one well below 1/devices, such as 1e-7.")
    public_keys = [
        parse_recipient_key(text) for text in (description.shuffler, description.analyser) if text is not None
    ]
    if public_keys and (len(public_keys) == 1 or public_keys[0] == public_keys[1]):
        raise InputError("shuffler and analyser must be two different public keys. For a dry run, omit both.")


def _build_domain(description: SurveyDescription) -> AnswerDomain:
    domain_count = sum(
        setting is not None for setting in (description.values, description.bounds, description.norm)
    )
    if domain_count != 1 or (description.size is None) != (description.norm is None):
        raise InputError(
            "Declare exactly one answer domain: values for a category, bounds for numbers, or size and norm for a "
            "vector."
        )
    if description.values is not None:
        return CategoricalDomain(description.values, description.other)
    if description.other or description.method or description.crowd:
        raise InputError("other, method and crowd apply only to a survey with values. Remove them.")
    if description.bounds is not None:
        return BoxDomain(description.bounds)
    return BallDomain(description.size or 0, description.norm or 0)


def _choose_randomizer(description: SurveyDescription, domain: AnswerDomain) -> tuple[Randomizer, Decimal]:
    """Return the randomizer for `domain`, and its local ε."""
    if isinstance(domain, CategoricalDomain):
        oracle = _choose_frequency_oracle(description, len(domain.labels))
        return oracle, oracle.epsilon
    local_epsilon = _resolve_local_epsilon(description, None)
    if local_epsilon is None:
        raise _build_local_epsilon_error(description, None)
    if isinstance(domain, BoxDomain):
        return HybridPiecewiseMechanism.from_epsilon(len(domain.bounds), local_epsilon), local_epsilon
    return PrivUnit.from_epsilon(domain.dimension, local_epsilon), local_epsilon


def _choose_frequency_oracle(description: SurveyDescription, value_count: int) -> _AnyFrequencyOracle:
    """Return the oracle with the lowest total squared error, each at the local ε that its amplification allows."""
    method = description.method
    if description.crowd:
        if method not in (None, "response"):
            raise InputError('crowd requires reports that each name one value. Set method = "response".')
        method = "response"
    if method == "unary" and value_count > MAX_UNARY_VALUES:
        raise InputError(
            f'method = "unary" supports up to {MAX_UNARY_VALUES:,} values, not {value_count:,}. '
            'Set method = "hadamard".'
        )

    candidates: list[_AnyFrequencyOracle] = []
    allows_response = method in (None, "response")
    if allows_response and (local_epsilon := _resolve_local_epsilon(description, value_count)):
        candidates.append(RandomizedResponse(value_count, local_epsilon))
    if method != "response" and (local_epsilon := _resolve_local_epsilon(description, None)):
        if method == "unary" or (method is None and value_count <= _MAX_DEFAULT_UNARY_VALUES):
            candidates.append(UnaryEncoding(value_count, local_epsilon))
        if method != "unary":
            candidates.append(HadamardResponse.from_epsilon(value_count, local_epsilon))
    if not candidates:
        raise _build_local_epsilon_error(description, value_count if allows_response else None)
    # The variance of one count, if each value is reported once, is proportional to the total squared error.
    return min(candidates, key=lambda oracle: float(oracle.compute_variance(value_count, np.ones(1))[0]))


def _resolve_local_epsilon(
    description: SurveyDescription, response_value_count: int | None
) -> Decimal | None:
    """Return the local ε, or None if the stated one is too large for the central guarantee.

    Every party runs this check itself. `response_value_count` selects the tighter amplification bound for randomized
    response over that many values; None selects the bound for any randomizer.
    """
    if description.devices is None:
        return description.epsilon
    if description.local_epsilon is None:
        return calibrate_local_epsilon(
            description.epsilon, description.devices, description.delta, response_value_count
        )
    delta = compute_shuffled_delta(
        float(description.local_epsilon),
        description.devices,
        float(description.epsilon),
        response_value_count,
    )
    return description.local_epsilon if delta <= description.delta else None


def _build_local_epsilon_error(
    description: SurveyDescription, response_value_count: int | None
) -> InputError:
    max_local_epsilon = calibrate_local_epsilon(
        description.epsilon, description.devices, description.delta, response_value_count
    )
    return InputError(
        f"local_epsilon is {description.local_epsilon}, but {description.devices:,} devices achieve "
        f"{PrivacyCost(description.epsilon, description.delta)} only if it is at most {max_local_epsilon}. Lower it, "
        "or omit it."
    )
