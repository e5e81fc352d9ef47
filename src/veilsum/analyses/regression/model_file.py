"""The file of a regression model: JSON with the fitted model, the declarations of its columns and its privacy cost.

The keys are those that `--format json` prints, so that output can be opened too. A file may be untrusted. It contains
no code, path or address, its size is limited, and its declarations pass the same validation as a study file's.
"""

import datetime
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from veilsum.accounting import PrivacyCost
from veilsum.accounting.budget import parse_decimal
from veilsum.analyses.regression.design_matrix import build_training_request
from veilsum.config.fitted_model import FittedModel
from veilsum.config.identity import RequestRecord
from veilsum.config.schema import ColumnDeclaration, ReadOptions
from veilsum.config.sites import parse_read_options
from veilsum.config.validation import get_encoded_fields
from veilsum.errors import InputError, suggest_name
from veilsum.ledger.ledger import Charge, LedgerEntry, ReleaseOutcome

MODEL_FILE_FORMAT = "veilsum model"
MODEL_FILE_VERSION = 2  # Version 1 has no interactions, and imputes means.
MAX_MODEL_FILE_BYTES = 64 * 2**20

_EXPORT_HINT = "Write a model file with model.save or veilsum export."


class _ModelFileRequest(msgspec.Struct):
    """The part of the training request that the model itself does not record."""

    where: str | None = None


class _ModelFile(msgspec.Struct, kw_only=True):
    """The file format. Unknown keys are ignored, so adding a key with a default needs no new version."""

    format: str = MODEL_FILE_FORMAT
    version: int = MODEL_FILE_VERSION
    name: str | None = None
    number: int = 0
    date: datetime.datetime
    epsilon: float
    delta: float
    rho: float = 0
    guarantee: str
    trust: str
    simulated: bool = False
    fallback: dict[str, float] | None = None
    bounds: tuple[str, ...]
    mechanism: str
    request: _ModelFileRequest = msgspec.field(name="question")
    columns: dict[str, ColumnDeclaration]
    read: dict[str, Any] = {}
    model: FittedModel


def write_model_file(path: Path, model_dict: Mapping[str, Any]) -> None:
    """Write the keys of `model_dict`, the result of `Model.to_dict`, that belong in a model file."""
    content = msgspec.json.format(msgspec.json.encode(msgspec.convert(model_dict, _ModelFile)), indent=1)
    try:
        path.write_bytes(content + b"\n")
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror}. The model is still in the ledger."
        ) from None


def read_model_file(path: Path, name: str | None) -> tuple[ReleaseOutcome, FittedModel, ReadOptions]:
    """Return the arguments from which to construct a `Model`. `name` selects one of the models in a run's output."""
    document = _select_model(_read_json_object(path), name)
    if "model" not in document or document.get("format", MODEL_FILE_FORMAT) != MODEL_FILE_FORMAT:
        raise InputError(f"It holds no model. {_EXPORT_HINT}")
    if document.get("version", MODEL_FILE_VERSION) not in (1, MODEL_FILE_VERSION):
        raise InputError(
            f"It has format version {document['version']!r:.20}; this veilsum reads 1 to {MODEL_FILE_VERSION}. "
            "Upgrade veilsum."
        )
    try:
        model_file = msgspec.convert(document, _ModelFile)
    except msgspec.ValidationError as error:
        raise InputError(f"It is damaged: {error!s:.200}. Get a new copy.") from None
    return _build_outcome(model_file), model_file.model, parse_read_options(model_file.read, ReadOptions())


def _read_json_object(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_MODEL_FILE_BYTES + 1)
        if len(content) > MAX_MODEL_FILE_BYTES:
            raise InputError(
                f"It is larger than {MAX_MODEL_FILE_BYTES >> 20} MiB. Check that it is not a data file."
            )
        # Some shells write UTF-16 when output is redirected.
        encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        return msgspec.json.decode(content.decode(encoding), type=dict[str, Any])
    except OSError as error:
        raise InputError(f"It cannot be opened: {error.strerror}. Check its path.") from None
    except msgspec.DecodeError, UnicodeError, RecursionError:
        raise InputError(f"It is not a JSON object. {_EXPORT_HINT}") from None


def _select_model(document: dict[str, Any], name: str | None) -> dict[str, Any]:
    """Return the release `name` if `document` is the output of `veilsum run`, and otherwise `document` itself."""
    releases = document.get("releases")
    if not isinstance(releases, dict):
        return document
    models = {
        release_name: release
        for release_name, release in releases.items()
        if isinstance(release, dict) and "model" in release
    }
    if name is None and len(models) <= 1:
        return next(iter(models.values()), {})
    if name not in models:
        problem = "It holds several models, so name one" if name is None else f"It has no model {name!r:.60}"
        raise InputError(f"{problem}. {suggest_name(name or '', models)}")
    return models[name]


def _parse_cost(amounts: Mapping[str, object]) -> PrivacyCost:
    return PrivacyCost(*(parse_decimal(key, amounts.get(key, 0)) for key in ("epsilon", "delta", "rho")))


def _build_outcome(model_file: _ModelFile) -> ReleaseOutcome:
    """Reconstruct the ledger entry of the model's release, as far as `model_file` records it."""
    model = model_file.model
    cost = _parse_cost(get_encoded_fields(model_file))
    request = replace(build_training_request(model), where=model_file.request.where, cost=cost)
    charge = Charge(
        name=model_file.name,
        request_record=RequestRecord(request, model_file.columns),
        why="",
        cost=cost,
        budget_charge=cost,
        bounds=model_file.bounds,
        mechanism=model_file.mechanism,
        trust=model_file.trust,
        guarantee=model_file.guarantee,
        fallback=None if model_file.fallback is None else _parse_cost(model_file.fallback),
        simulated=model_file.simulated,
    )
    return ReleaseOutcome(LedgerEntry(model_file.number, model_file.date, charge), replayed=False)
