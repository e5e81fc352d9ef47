"""The domains of survey answers, and the encoding of raw answers for a randomizer.

An answer that cannot be encoded never leaves the device. Each answer is converted independently, so changing one
answer never changes how another is counted.
"""

import array
import contextlib
import functools
import math
import numbers
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np

from veilsum.errors import DataError, InputError, mark_private
from veilsum.plan import Float64Array, Int64Array
from veilsum.survey.randomizer import sample_uniform_integers

MAX_VALUES = 2**20
MAX_DIMENSION = 2**14
MAX_BOUND = 1e100

AnswerValue = bool | int | float | str

# Equal answers of these types have the same canonical form, so a set may merge them.
_HASH_SAFE_TYPES = {str, int, float, bool, type(None)}
_UNKNOWN_CODE = -1

_BOOLEAN_BY_TEXT = {"false": 0, "true": 1}
_BOOLEAN_BY_YES_NO: dict[AnswerValue | None, int] = {"no": 0, "yes": 1}  # only for a Boolean domain
_TEXT_BY_BOOLEAN: dict[AnswerValue | None, str] = {0: "false", 1: "true"}


class CategoricalDomain(msgspec.Struct, frozen=True, dict=True):
    """A list of values. An answer is encoded as its index in `labels`."""

    values: tuple[AnswerValue, ...]
    has_other: bool  # whether a final label, None, stands for every other answer

    def __post_init__(self) -> None:
        if len(self.labels) < 2 or len(self.values) > MAX_VALUES:
            message = f"values must hold from 2 to {MAX_VALUES:,} answers, not {len(self.values):,}."
            if self.has_other and not self.values:
                message += " If the curator found none, more people must opt in."
            raise InputError(message)
        if None in self._code_by_value:
            raise InputError("values must be text, finite numbers, or true and false. For None, set other.")
        if len(self._code_by_value) < len(self.values):
            duplicate = next(
                value
                for code, value in enumerate(self.values)
                if self._code_by_value[canonicalize_answer(value)] != code
            )
            raise InputError(
                f"values holds {duplicate!r:.60} twice, ignoring case and equivalent spellings. Remove one."
            )

    @property
    def labels(self) -> tuple[AnswerValue | None, ...]:
        return (*self.values, None) if self.has_other else self.values

    def create_placeholder(self) -> object:
        """Return an answer that carries no information: a uniformly random value."""
        return self.values[int(sample_uniform_integers(len(self.values), 1)[0])]

    def encode_answers(self, answers: Any) -> Int64Array:
        """Return the code of each answer. Raise DataError for an undeclared answer, unless `has_other` is true."""
        answer_sequence = to_answer_sequence(answers)
        codes = self._encode_integer_range(answer_sequence)
        if codes is None:
            codes = self._encode_by_lookup(to_hashable_answers(answer_sequence))
        if not codes.size or 0 <= codes.min() <= codes.max() < len(self.values):
            return codes
        is_undeclared = (codes < 0) | (codes >= len(self.values))
        if not self.has_other:
            index = int(is_undeclared.argmax())
            answer_text = mark_private(f"{answer_sequence[index]!s:.60}")
            raise DataError(
                f"Answer {index + 1:,} ({answer_text}) is not among the survey's values, so nothing was reported. "
                "Add it to values, or set other to count all undeclared answers together."
            )
        return np.where(is_undeclared, len(self.values), codes)

    def _encode_integer_range(self, answers: Any) -> Int64Array | None:
        """Encode integer `answers` by subtraction if the values are consecutive integers. Otherwise return None."""
        if self._range_start is None:
            return None
        if isinstance(answers, list):
            answers = _pack_integers(answers)
        if not (
            isinstance(answers, np.ndarray) and answers.ndim == 1 and np.can_cast(answers.dtype, np.int64)
        ):
            return None
        integers: Int64Array = answers.astype(np.int64, copy=False)
        return integers - self._range_start if self._range_start else integers

    def _encode_by_lookup(self, answers: Sequence[Any]) -> Int64Array:
        code_by_answer = {answer: self._find_code(answer) for answer in set(answers)}
        return np.fromiter(map(code_by_answer.__getitem__, answers), np.int64, len(answers))

    def _find_code(self, answer: object) -> int:
        key = canonicalize_answer(answer)
        if isinstance(key, str) and key not in self._code_by_value:
            if key in _BOOLEAN_BY_YES_NO and isinstance(self.values[0], bool):
                key = _BOOLEAN_BY_YES_NO[key]
            else:
                key = _BOOLEAN_BY_TEXT.get(key, _parse_number(key))
        if key is None:
            return _UNKNOWN_CODE
        # A number also matches the text that spells it, because files and data frames differ in which they hold.
        for spelling in (key, str(key), _TEXT_BY_BOOLEAN.get(key)):
            if spelling in self._code_by_value:
                return self._code_by_value[spelling]
        return _UNKNOWN_CODE

    @functools.cached_property
    def _code_by_value(self) -> dict[AnswerValue | None, int]:
        return {canonicalize_answer(value): code for code, value in enumerate(self.values)}

    @functools.cached_property
    def _range_start(self) -> int | None:
        """The first value, if the values are consecutive integers in ascending order."""
        keys = list(self._code_by_value)
        start = keys[0]
        if not (isinstance(start, int) and abs(start) < 2**62):
            return None
        return start if keys == list(range(start, start + len(keys))) else None


class BoxDomain(msgspec.Struct, frozen=True):
    """Numbers that each have a lower and an upper bound. They are clipped, and scaled to [−1, 1]."""

    bounds: tuple[tuple[float, float], ...]

    def __post_init__(self) -> None:
        if not 1 <= len(self.bounds) <= MAX_DIMENSION:
            raise InputError(f"bounds must hold from 1 to {MAX_DIMENSION:,} pairs, not {len(self.bounds):,}.")
        for low, high in self.bounds:
            if not (-MAX_BOUND <= low < high <= MAX_BOUND and high - low >= 1 / MAX_BOUND):
                raise InputError(
                    f"bounds must be a finite number and then a larger one, not {low} and {high}."
                )

    @property
    def center(self) -> Float64Array:
        return np.array([(low + high) / 2 for low, high in self.bounds])

    @property
    def radius(self) -> Float64Array:
        return np.array([(high - low) / 2 for low, high in self.bounds])

    def create_placeholder(self) -> object:
        """Return an answer that carries no information: the center."""
        return self.center

    def encode_answers(self, answers: Any) -> Float64Array:
        """Return a row of scaled numbers for each answer."""
        low, high = np.transpose(self.bounds)
        clipped = np.clip(_to_matrix(answers, len(self.bounds)), low, high)
        encoded: Float64Array = (clipped - self.center) / self.radius
        return encoded

    def project_mean(self, encoded_mean: Float64Array) -> Float64Array:
        """Return the nearest point of the encoded domain."""
        return np.clip(encoded_mean, -1, 1)


class BallDomain(msgspec.Struct, frozen=True):
    """Vectors whose L2 norm is clipped to `norm`. They are scaled to the unit ball."""

    dimension: int
    norm: float

    def __post_init__(self) -> None:
        if not 2 <= self.dimension <= MAX_DIMENSION:
            raise InputError(
                f"size must be from 2 to {MAX_DIMENSION:,}, not {self.dimension}. For one number, give bounds."
            )
        if not 1 / MAX_BOUND <= self.norm <= MAX_BOUND:
            raise InputError(f"norm must be a positive, finite number, not {self.norm}.")

    @property
    def center(self) -> Float64Array:
        return np.zeros(self.dimension)

    @property
    def radius(self) -> Float64Array:
        return np.full(self.dimension, self.norm)

    def create_placeholder(self) -> object:
        """Return an answer that carries no information: the center."""
        return self.center

    def encode_answers(self, answers: Any) -> Float64Array:
        """Return a scaled vector for each answer."""
        vectors = np.clip(
            _to_matrix(answers, self.dimension), -1e150, 1e150
        )  # so that the squares are finite
        encoded: Float64Array = vectors / np.maximum(
            np.linalg.norm(vectors, axis=1, keepdims=True), self.norm
        )
        return encoded

    def project_mean(self, encoded_mean: Float64Array) -> Float64Array:
        """Return the nearest point of the encoded domain."""
        return encoded_mean / max(1.0, math.hypot(*encoded_mean))


type AnswerDomain = CategoricalDomain | BoxDomain | BallDomain


def unwrap_scalar(value: Any) -> Any:
    """Convert a NumPy scalar to a Python one. A float16 or float32 becomes the decimal that it prints as."""
    if isinstance(value, np.float16 | np.float32) and not float(value).is_integer():
        return float(str(value))
    if isinstance(value, np.datetime64 | np.timedelta64):
        return value  # its item() may be a bare integer
    return value.item() if isinstance(value, np.generic) else value


def canonicalize_answer(answer: object) -> AnswerValue | None:
    """Return the canonical form of `answer`, or None if it is missing or is neither text nor a number.

    Text is stripped and case-folded, and an integral number such as 1.0 becomes an int.
    """
    answer = unwrap_scalar(answer)
    if isinstance(answer, str):
        return unicodedata.normalize("NFC", answer.strip().casefold())
    if isinstance(answer, numbers.Real | Decimal) and not isinstance(answer, np.timedelta64):
        return _canonicalize_number(answer)
    return None


def to_answer_sequence(answers: Any) -> Sequence[Any]:
    """Convert any column of answers to a list or a NumPy array."""
    is_column = isinstance(answers, Iterable) and not isinstance(answers, str | bytes | Mapping)
    if not is_column or getattr(answers, "ndim", 1) == 0:
        raise InputError(
            "answers must be a list or an array, with one answer for each device. For one device, pass [answer]."
        )
    if np.ma.isMaskedArray(answers):
        return list(answers.tolist())
    if hasattr(answers, "__array__"):
        return _array_to_sequence(answers)
    return answers if isinstance(answers, list) else list(answers)


def to_hashable_answers(answers: Sequence[Any]) -> Sequence[Any]:
    """Return `answers` in a form in which any two equal items have the same canonical form.

    Raw answers lack that property: 1 + 0j equals 1, but is not a valid answer.
    """
    if isinstance(answers, np.ndarray):
        if answers.dtype in (np.float16, np.float32) and answers.ndim == 1:
            unique_numbers, indices = np.unique(answers, return_inverse=True)
            return list(np.array([canonicalize_answer(number) for number in unique_numbers], object)[indices])
        is_temporal = answers.dtype.kind in "mM"
        answers = list(answers) if is_temporal else answers.tolist()
    if set(map(type, answers)) <= _HASH_SAFE_TYPES:
        return answers
    return [canonicalize_answer(_require_scalar(answer)) for answer in answers]


def _canonicalize_number(number: Any) -> AnswerValue | None:
    try:
        nearest_float = float(number)
    except OverflowError, ValueError:
        return None
    if not nearest_float.is_integer():
        return nearest_float if math.isfinite(nearest_float) else None
    # Prefer the exact value, because a float rounds large integers.
    return int(number if number == int(number) else nearest_float)


def _parse_number(text: str) -> AnswerValue | None:
    for number_type in (int, float):
        with contextlib.suppress(ValueError):
            return canonicalize_answer(number_type(text))
    return None


def _require_scalar(answer: Any) -> Any:
    if getattr(answer, "shape", None) == () and not isinstance(answer, np.generic):
        return np.asarray(answer)[()]  # a zero-dimensional array or tensor
    if isinstance(answer, Iterable) and not isinstance(answer, str | bytes):
        raise DataError("Each answer must be a single value, such as a word or a number.")
    return answer


def _array_to_sequence(answers: Any) -> Sequence[Any]:
    """Convert an array, series or data frame from any library. A single column becomes one-dimensional."""
    column_names: Any = getattr(answers, "columns", [])
    if len(column_names) == 1 and hasattr(answers[column_names[0]], "to_list"):
        answers = answers[column_names[0]]
    converted: Any = np.asarray(answers)
    # One null converts an integer column to floats, which would round the other answers if they are large.
    if converted.dtype == np.float64 and converted.ndim == 1 and (np.abs(converted) >= 2**53).any():
        if hasattr(answers, "to_pylist"):
            return list(answers.to_pylist())
        if hasattr(answers, "to_list"):
            return list(answers.to_list())
    sequence: Sequence[Any] = converted[:, 0] if converted.shape[1:] == (1,) else converted
    return sequence


def _pack_integers(answers: list[Any]) -> Any:
    """Return `answers` as an array if all are integers, and otherwise unchanged.

    `np.asarray` on the list is slower, and would convert a mixed list to text.
    """
    for pack in (bytearray, functools.partial(array.array, "q")):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            return np.asarray(pack(answers))
    return answers


def _to_matrix(answers: Any, dimension: int) -> Float64Array:
    """Return `answers` as a matrix with `dimension` columns. Raise DataError for a missing or non-numeric answer."""
    answer_sequence = to_answer_sequence(answers)
    expected = "one number" if dimension == 1 else f"{dimension} numbers"
    shape_error = DataError(f"Each answer must be {expected}.")
    dtype_kind = answer_sequence.dtype.kind if isinstance(answer_sequence, np.ndarray) else None
    if dtype_kind in ("m", "M", "c"):  # NumPy would silently cast times and complex numbers
        raise shape_error
    try:
        matrix = np.asarray(list(answer_sequence) if dtype_kind == "O" else answer_sequence, np.float64)
    except TypeError, ValueError, OverflowError:
        raise shape_error from None
    if len(matrix) and (matrix.shape[1:] or (1,)) != (dimension,):
        raise shape_error
    matrix = matrix.reshape(len(matrix), dimension)
    is_missing = np.isnan(matrix).any(axis=1)
    if is_missing.any():
        raise DataError(
            f"Answer {int(is_missing.argmax()) + 1:,} is missing, so nothing was reported. Replace it with a fixed "
            "number: a device that sends no report reveals that it had no answer."
        )
    return matrix
