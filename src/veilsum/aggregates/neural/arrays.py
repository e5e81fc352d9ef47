"""A data owner's training examples as arrays, either supplied directly or encoded from a table's rows."""

import abc
import dataclasses
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NoReturn, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from veilsum.aggregates.contribution_bounds import RowBound
from veilsum.aggregates.features import (
    Feature,
    MatrixQuery,
    NumericFeature,
    build_labeled_condition,
    fetch_matrix_with_units,
    get_feature_input,
    scale_to_unit_interval,
    to_group_indices,
)
from veilsum.errors import DataError
from veilsum.plan import Dataset, Float64Array, Int64Array
from veilsum.sql.expressions import Expr

VARIABLE_SIZE = -1  # in a shape, an axis whose size differs between examples
MAX_INPUT_COUNT = 64
MAX_EXAMPLE_SIZE = 2**26  # the number of values in one example's input or target

type ElementType = Literal["float", "integer"]
type TensorShape = Annotated[
    tuple[Annotated[int, msgspec.Meta(ge=VARIABLE_SIZE, le=2**32)], ...], msgspec.Meta(max_length=8)
]
# Each input and then the targets, as float32 or int64 and with a leading axis of examples.
type ExampleArrays = tuple[NDArray[Any], ...]


class TensorSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """The public shape and type of one example's input or target. An input with a `name` is a keyword argument."""

    tag: ClassVar[str] = "tensor_spec"

    shape: TensorShape
    type: ElementType = "float"
    name: Annotated[str, msgspec.Meta(pattern=r"^\w{1,100}\Z")] | None = None

    @classmethod
    def from_array(cls, array: NDArray[Any], name: str | None = None) -> "TensorSpec":
        """Describe the examples along the first axis of `array`."""
        return cls(array.shape[1:], "integer" if array.dtype == np.int64 else "float", name)

    def accepts(self, other: "TensorSpec") -> bool:
        """Return whether every tensor that `other` describes also matches this specification."""
        return (self.type, self.name, len(self.shape)) == (other.type, other.name, len(other.shape)) and all(
            size in (other_size, VARIABLE_SIZE)
            for size, other_size in zip(self.shape, other.shape, strict=True)
        )

    @property
    def synthetic_shape(self) -> tuple[int, ...]:
        """The shape, with a typical size for each variable axis."""
        return tuple(32 if size == VARIABLE_SIZE else size for size in self.shape)

    def build_array(self, example_count: int, value: float) -> NDArray[Any]:
        dtype = np.int64 if self.type == "integer" else np.float32
        return np.full((example_count, *self.synthetic_shape), value, dtype)

    def describe(self, default_name: str) -> str:
        return f"{self.type} {self.name or default_name} of shape {list(self.shape)}"


class InputSpec(msgspec.Struct, frozen=True):
    """The public description of a module's examples: tensors or, with a `target`, table rows that satisfy `where`."""

    tag: ClassVar[str] = "input_spec"

    inputs: tuple[TensorSpec, ...]  # all with names, in alphabetical order, or all without
    targets: TensorSpec
    features: tuple[Feature, ...] = ()
    target: Feature | None = None
    where: Expr | None = None
    contribution_bound: RowBound | None = None  # samples each privacy unit's rows; the plan pays for each row

    @property
    def row_condition(self) -> Expr | None:
        """The condition that a table row must meet to become an example."""
        return self.where if self.target is None else build_labeled_condition(self.where, self.target)

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        """The inputs and then the targets."""
        return *self.inputs, self.targets

    @property
    def has_variable_shape(self) -> bool:
        return any(VARIABLE_SIZE in tensor.shape for tensor in self.tensors)

    def accepts(self, other: "InputSpec") -> bool:
        """Return whether every example that `other` describes also matches this specification."""
        return len(self.inputs) == len(other.inputs) and all(
            map(TensorSpec.accepts, self.tensors, other.tensors)
        )

    def build_constant_examples(
        self, example_count: int, value: float, target: float
    ) -> tuple[object, object]:
        """Return inputs that are filled with `value` and targets that are filled with `target`, for an audit."""
        inputs = [tensor.build_array(example_count, value) for tensor in self.inputs]
        named_inputs = {
            spec.name: array for spec, array in zip(self.inputs, inputs, strict=True) if spec.name
        }
        return named_inputs or inputs, self.targets.build_array(example_count, target)

    def describe(self) -> str:
        inputs = ", ".join(tensor.describe("inputs") for tensor in self.inputs)
        return f"{inputs} and {self.targets.describe('targets')}"


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ExampleDataset(abc.ABC):
    """One data owner's examples for a neural network."""

    input_spec: InputSpec  # the shapes and types of one example, which are public
    unit_ids: Int64Array | None = None  # equal for the examples of one privacy unit
    is_callers_own: bool = (
        False  # passed to `veilsum.torch`, which checks the labels against the caller's module
    )

    @property
    @abc.abstractmethod
    def example_count(self) -> int: ...

    @abc.abstractmethod
    def read_examples(self, indices: Int64Array) -> Iterator[ExampleArrays]:
        """Yield the examples at `indices`, together if their shape is fixed. Skip any that cannot be read."""

    @abc.abstractmethod
    def select_examples(self, indices: Int64Array) -> Self:
        """Return a dataset of the examples at `indices`."""

    @abc.abstractmethod
    def list_target_values(self) -> NDArray[Any]:
        """Return the distinct integer targets, or the extremes of float targets. They are not private."""

    def as_table(self) -> NoReturn:
        raise DataError("The data is arrays, which only a neural network can be trained on. Give a table.")

    def check_privacy_unit(self, is_person_level: bool) -> None:
        """Raise `DataError` unless the examples have ids exactly when the privacy unit is a person."""
        if self.unit_ids is not None and not is_person_level:
            raise DataError(
                "The data has ids of people, but the privacy unit is a row, which would not protect all of a person's "
                'examples. Use a study with a unit such as { column = "id", max_rows = 5 }, or leave the ids out. '
                "Several inputs go in a tuple of their own: ((first, second), targets)."
            )
        if self.unit_ids is None and is_person_level:
            raise DataError(
                "The study's privacy unit is a person, so the data must include each example's id. Give "
                "(inputs, targets, ids) or (dataset, ids), or in a file an array named person."
            )

    def group_by_unit(self) -> list[Int64Array]:
        """Return the indices of each privacy unit's examples, in their original order."""
        assert self.unit_ids is not None
        if not len(self.unit_ids):
            return []
        order = np.argsort(self.unit_ids, kind="stable")
        unit_starts = np.flatnonzero(np.diff(self.unit_ids[order])) + 1
        return np.split(order, unit_starts)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ArrayDataset(ExampleDataset):
    """Examples in memory."""

    arrays: ExampleArrays

    @classmethod
    def from_arrays(cls, inputs: object, targets: object, unit_ids: object = None) -> "ArrayDataset":
        """Convert arrays or tensors, or raise `DataError`. `inputs` is one of them, or a tuple or dict of them."""
        input_spec, arrays = convert_example_arrays(inputs, targets)
        ids = None if unit_ids is None else convert_unit_ids(unit_ids)
        if len({len(array) for array in (*arrays, ids) if array is not None}) > 1:
            raise DataError("The arrays differ in length. Give each array one entry for every example.")
        return cls(input_spec=input_spec, unit_ids=ids, arrays=arrays)

    @classmethod
    def from_file(cls, path: Path | None) -> "ArrayDataset":
        """Read the arrays `x`, `y` and optionally `person` from an .npz file, or raise `DataError`."""
        try:
            with np.load(path or "", allow_pickle=False) as archive:
                inputs = archive["x"]
                targets = archive["y"]
                unit_ids = archive.get("person")
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
            raise DataError(
                f"{path} cannot be read as arrays. Write it with numpy.savez(file, x=inputs, y=targets)."
            ) from None
        return cls.from_arrays(inputs, targets, unit_ids)

    @property
    def example_count(self) -> int:
        return len(self.arrays[-1])

    def read_examples(self, indices: Int64Array) -> Iterator[ExampleArrays]:
        yield tuple(array.take(indices, axis=0) for array in self.arrays)

    def select_examples(self, indices: Int64Array) -> Self:
        unit_ids = None if self.unit_ids is None else self.unit_ids[indices]
        return dataclasses.replace(self, unit_ids=unit_ids, arrays=next(self.read_examples(indices)))

    def list_target_values(self) -> NDArray[Any]:
        return summarize_targets(self.arrays[-1])


def convert_example_arrays(inputs: object, targets: object) -> tuple[InputSpec, ExampleArrays]:
    """Return the specification and the arrays of examples along a first axis, or raise `DataError`."""
    named_inputs: Sequence[tuple[str | None, object]] = [(None, inputs)]
    if isinstance(inputs, Mapping):
        if not all(isinstance(name, str) and name.isidentifier() for name in inputs):
            raise DataError("The keys of a dict of inputs must be the names of the module's parameters.")
        named_inputs = [(name, inputs[name]) for name in sorted(inputs)]
    elif isinstance(inputs, tuple | list) and all(getattr(item, "ndim", 0) for item in inputs):
        named_inputs = [(None, item) for item in inputs]
    if not 1 <= len(named_inputs) <= MAX_INPUT_COUNT:
        raise DataError(f"An example has {len(named_inputs):,} inputs; expected from 1 to {MAX_INPUT_COUNT}.")
    arrays = [_convert_array(name or "inputs", value, bytes_are_floats=True) for name, value in named_inputs]
    target_array = _convert_array("targets", targets, bytes_are_floats=False)
    input_specs = (
        TensorSpec.from_array(array, name) for array, (name, _) in zip(arrays, named_inputs, strict=True)
    )
    return InputSpec(tuple(input_specs), TensorSpec.from_array(target_array)), (*arrays, target_array)


def convert_unit_ids(value: object) -> Int64Array:
    """Return integers that are equal where the ids in `value` are, or raise `DataError`."""
    unit_ids = np.asarray(_convert_tensor(value))
    if unit_ids.ndim != 1 or unit_ids.dtype.kind not in "iuUS":
        raise DataError(
            "The ids of people must be an array of integers or of strings, one for every example."
        )
    return np.unique(unit_ids, return_inverse=True)[1].astype(np.int64)


def summarize_targets(targets: NDArray[Any]) -> NDArray[Any]:
    """Return the distinct values of integer `targets`, or the smallest and largest of float `targets`."""
    if targets.dtype == np.int64 or not targets.size:
        return np.unique(targets)
    return np.array([targets.min(), targets.max()])


def validate_examples(dataset: Dataset, input_spec: InputSpec) -> None:
    """Raise if `dataset` cannot supply the examples that `input_spec` describes. This reads no row."""
    if not isinstance(dataset, ExampleDataset):
        _build_matrix_query(input_spec).validate_table(dataset.as_table())
        return
    if input_spec.target is not None:
        raise DataError("The release names columns, but the data is arrays. Give input_shape instead.")
    if not input_spec.accepts(dataset.input_spec):
        raise DataError(
            f"The release is for {input_spec.describe()}, but the data has {dataset.input_spec.describe()}."
        )


def load_examples(
    dataset: Dataset, input_spec: InputSpec, privacy_unit_id: Expr | None = None
) -> ExampleDataset:
    """Return the examples that `input_spec` describes, within its contribution bound.

    With a `privacy_unit_id`, all of a table's rows are returned, with their units' ids.
    """
    if isinstance(dataset, ExampleDataset):
        # The dataset's own specification depends on all its examples, so it must not decide how any one is read.
        dataset = dataclasses.replace(dataset, input_spec=input_spec)
        return _apply_row_bound(dataset, input_spec.contribution_bound)
    query = _build_matrix_query(input_spec)
    if privacy_unit_id is None:
        return _convert_matrix(input_spec, query.fetch_matrix(dataset.as_table()))
    matrix, unit_ids = fetch_matrix_with_units(
        dataset.as_table(), query.columns, query.where, privacy_unit_id
    )
    return _convert_matrix(input_spec, matrix, unit_ids)


def encode_features(features: tuple[Feature, ...], matrix: Float64Array) -> NDArray[np.float32]:
    """Return a module's inputs for the rows of `matrix`, which has one column for each of `features`.

    A number is scaled from its bounds to [−1, 1], and is 0 if null. A category is one-hot encoded, with null last.
    """
    blocks: list[NDArray[Any]] = []
    for feature, values in zip(features, matrix.T, strict=False):
        if isinstance(feature, NumericFeature):
            blocks.append(_scale_feature(values, feature)[:, None])
        else:
            blocks.append(to_group_indices(values, feature)[:, None] == np.arange(feature.group_count))
    return np.concatenate(blocks, axis=1, dtype=np.float32)


def _build_matrix_query(input_spec: InputSpec) -> MatrixQuery:
    if input_spec.target is None:
        raise DataError("The release is for arrays, but the data is a table. Name a target and features.")
    columns = [get_feature_input(feature) for feature in (*input_spec.features, input_spec.target)]
    return MatrixQuery(columns, input_spec.where, input_spec.contribution_bound)


def _apply_row_bound(dataset: ExampleDataset, bound: RowBound | None) -> ExampleDataset:
    """Return the first `bound.max_rows` examples of each privacy unit."""
    if bound is None:
        return dataset
    selected = [indices[: bound.max_rows] for indices in dataset.group_by_unit()]
    return dataset.select_examples(np.concatenate([np.zeros(0, np.int64), *selected]))


def _convert_matrix(
    input_spec: InputSpec, matrix: Float64Array, unit_ids: Int64Array | None = None
) -> ArrayDataset:
    """Encode `matrix`, which has one column for each feature and then the target. Drop rows with a null target."""
    target = input_spec.target
    assert target is not None
    raw_targets = matrix[:, -1]
    targets: NDArray[Any]
    if isinstance(target, NumericFeature):
        targets = _scale_feature(raw_targets, target).astype(np.float32)
        has_target = ~np.isnan(raw_targets)
    else:
        targets = to_group_indices(raw_targets, target)
        has_target = targets < target.group_count - 1
    inputs = encode_features(input_spec.features, matrix)
    dataset = ArrayDataset(input_spec=input_spec, unit_ids=unit_ids, arrays=(inputs, targets))
    return dataset.select_examples(np.flatnonzero(has_target))


def _scale_feature(values: Float64Array, feature: NumericFeature) -> Float64Array:
    return np.nan_to_num(2 * scale_to_unit_interval(values, feature) - 1)


def _convert_array(name: str, value: object, *, bytes_are_floats: bool) -> NDArray[Any]:
    """Return `value` as float32 or int64, depending on its dtype and never on its values.

    With `bytes_are_floats`, uint8 and bool arrays are treated as pixels, not as token indices.
    """
    if type(value).__module__.partition(".")[0] in ("pandas", "polars"):
        raise DataError(
            f"The {name} are a frame or a series, in which one null turns integers into floats. "
            'Give an array of a stated type, such as .to_numpy("float32") or .to_numpy("int64").'
        )
    array = np.asarray(_convert_tensor(value)) if hasattr(value, "__array__") else None
    if array is None or not array.ndim or array.dtype.kind not in "biuf":
        raise DataError(
            f"The {name} must be a tensor or an array of numbers, with an entry for every example."
        )
    is_float = array.dtype.kind == "f" or (bytes_are_floats and array.dtype in (np.uint8, np.bool_))
    with np.errstate(all="ignore"):
        return np.require(array, np.float32 if is_float else np.int64, ["C", "W"])


def _convert_tensor(value: Any) -> object:
    """Return a PyTorch tensor on any device as an array, and any other `value` unchanged."""
    if not hasattr(value, "to_dense"):
        return value
    return (value.float() if value.is_floating_point() else value).to_dense().numpy(force=True)
