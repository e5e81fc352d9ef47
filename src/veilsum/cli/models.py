"""Commands for regression models: train, evaluate, export and predict."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from veilsum.cli.options import (
    DelimiterOption,
    DeltaOption,
    EncodingOption,
    EpsilonOption,
    FormatOption,
    HeaderOption,
    KeepRowsOption,
    KeyOption,
    NameOption,
    OutputFormat,
    QuotingOption,
    RhoOption,
    RowNamesOption,
    SheetOption,
    SkipAfterHeaderOption,
    SkipFooterOption,
    SkipOption,
    SkipRowsOption,
    StudyArgument,
    TrailingDelimitersOption,
    UsingOption,
    WhereOption,
    WhyOption,
    build_read_table,
)
from veilsum.errors import InputError
lazy from veilsum.analyses.regression.model import FilePredictions, Model, predict_file
lazy from veilsum.cli import output
lazy from veilsum.config.fitted_model import FittedClassifier, FittedOrdinal
lazy from veilsum.config.validation import is_windows_device_name
lazy from veilsum.plan import Float64Array
lazy from veilsum.results.render import format_value, render_text
lazy from veilsum.results.table import ResultTable
lazy from veilsum.study import Study

app = typer.Typer()


@app.command("train")
def train_model(
    study_path: StudyArgument,
    model_type: Annotated[
        str, typer.Argument(metavar="MODEL", help="logistic, linear, poisson, ordinal or cox.")
    ],
    features: Annotated[
        list[str], typer.Option(metavar="A,B,…", help="The predictor columns, and interactions such as a:b.")
    ],
    target: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column to predict.")] = None,
    time: Annotated[str | None, typer.Option(metavar="COLUMN", help="Cox: the follow-up time.")] = None,
    event: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Cox: whether follow-up ended in the event.")
    ] = None,
    strata: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Cox: a baseline hazard for each category.")
    ] = None,
    exposure: Annotated[str | None, typer.Option(metavar="COLUMN", help="Poisson: the time at risk.")] = None,
    treatment: Annotated[
        str | None, typer.Option(metavar="FEATURE", help="Spend more of the budget on this coefficient.")
    ] = None,
    missing: Annotated[
        str, typer.Option(metavar="impute|drop", help="How to handle a row with a missing feature.")
    ] = "impute",
    references: Annotated[
        list[str] | None,
        typer.Option("--reference", metavar="COLUMN=VALUE", help="A reference category. May be repeated."),
    ] = None,
    confidence: Annotated[float, typer.Option(metavar="LEVEL", help="The level of the intervals.")] = 0.95,
    epsilon: EpsilonOption = None,
    delta: DeltaOption = "0",
    rho: RhoOption = None,
    where: WhereOption = None,
    output_path: Annotated[
        Path | None, typer.Option("--out", metavar="FILE", help="Write the model file here.")
    ] = None,
    robust: Annotated[
        bool, typer.Option("--robust", help="Tolerate a poisoned site, at the cost of more noise.")
    ] = False,
    using: UsingOption = None,
    name: NameOption = None,
    why: WhyOption = "",
    key: KeyOption = None,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Release a regression model, and show its coefficients."""
    if output_path and (output_path.is_dir() or not output_path.parent.is_dir()):
        raise InputError(
            f"--out must name a file in an existing directory, not {output_path}. Nothing was charged."
        )
    feature_names = [feature.strip() for option_value in features for feature in option_value.split(",")]
    reference = dict(map(_parse_reference, references or ()))
    with output.show_release_progress() as progress:
        study = Study.load(study_path, key=key, progress=progress)
        model = study.train(
            model_type,
            target=target,
            features=feature_names,
            time=time,
            event=event,
            strata=strata,
            exposure=exposure,
            treatment=treatment,
            missing=missing,
            reference=reference,
            confidence=confidence,
            where=where,
            robust=robust,
            epsilon=epsilon,
            delta=delta,
            rho=rho,
            using=using or (),
            name=name,
            why=why,
        )
    output.print_result(model, output_format)
    output.print_remaining_budget(study)
    if output_path:
        _save_model(model, output_path)


@app.command("evaluate")
def evaluate_model(
    study_path: StudyArgument,
    model_source: Annotated[
        str, typer.Argument(metavar="MODEL", help="A release's name or number, or a model file.")
    ],
    horizon: Annotated[
        float | None, typer.Option(metavar="TIME", help="Cox: the time by which risks are evaluated.")
    ] = None,
    confidence: Annotated[float, typer.Option(metavar="LEVEL", help="The level of the intervals.")] = 0.95,
    where: WhereOption = None,
    epsilon: EpsilonOption = None,
    delta: DeltaOption = "0",
    rho: RhoOption = None,
    using: UsingOption = None,
    name: NameOption = None,
    why: WhyOption = "",
    key: KeyOption = None,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Release a model's performance on held-out rows."""
    with output.show_release_progress() as progress:
        study = Study.load(study_path, key=key, progress=progress)
        model = (
            Model.load(model_source)
            if Path(model_source).is_file()
            else _get_stored_model(study, model_source)
        )
        result = study.evaluate(
            model,
            where=where,
            horizon=horizon,
            confidence=confidence,
            epsilon=epsilon,
            delta=delta,
            rho=rho,
            using=using or (),
            name=name,
            why=why,
        )
    output.print_result(result, output_format)
    output.print_remaining_budget(study)


@app.command("export")
def export_model(
    study_path: StudyArgument,
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="A release's name, or its number in the ledger.")
    ],
    output_path: Annotated[
        Path | None, typer.Option("--out", metavar="FILE", help="Default: NAME.model.json.")
    ] = None,
    key: KeyOption = None,
) -> None:
    """Write a released model to a file, at no cost."""
    model = _get_stored_model(Study.load(study_path, key=key), name)
    _save_model(model, output_path or Path(_build_model_file_name(name)))


@app.command("predict")
def predict_rows(
    model_path: Annotated[
        Path, typer.Argument(metavar="MODEL", help="A model file, or a model printed as JSON.")
    ],
    data_path: Annotated[Path, typer.Argument(metavar="DATA", help="A table with the model's features.")],
    name: Annotated[
        str | None, typer.Option(metavar="N", help="The model to use, if the file has several.")
    ] = None,
    id_column: Annotated[
        str | None, typer.Option("--id", metavar="COLUMN", help="An id column to copy to the output.")
    ] = None,
    times: Annotated[
        list[float] | None,
        typer.Option("--time", metavar="T", help="Cox: predict survival to this time. May be repeated."),
    ] = None,
    header: HeaderOption = None,
    encoding: EncodingOption = None,
    delimiter: DelimiterOption = None,
    skip: SkipOption = None,
    skip_footer: SkipFooterOption = None,
    skip_after_header: SkipAfterHeaderOption = None,
    skip_rows: SkipRowsOption = None,
    keep_rows: KeepRowsOption = None,
    skip_if_blank: Annotated[
        str | None, typer.Option(metavar="HEADER", help="Ignore the rows in which this cell is blank.")
    ] = None,
    fill_merged: Annotated[
        bool | None, typer.Option(help="Whether a merged cell's value applies to each of its rows.")
    ] = None,
    use_labels: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Read its value labels. May be repeated.")
    ] = None,
    use_codes: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Read its stored codes. May be repeated.")
    ] = None,
    row_names: RowNamesOption = False,
    trailing_delimiters: TrailingDelimitersOption = False,
    sheet: SheetOption = None,
    quoting: QuotingOption = None,
    decimal: Annotated[str | None, typer.Option(metavar="MARK", help="The decimal mark.")] = None,
    thousands: Annotated[str | None, typer.Option(metavar="MARK", help="The thousands separator.")] = None,
    missing: Annotated[
        list[str] | None, typer.Option(metavar="CODE", help="A code for a missing value. May be repeated.")
    ] = None,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Apply a released model to new rows. Needs no study, and costs nothing."""
    read = build_read_table(
        header=header,
        encoding=encoding,
        delimiter=delimiter,
        skip=skip,
        skip_footer=skip_footer,
        skip_after_header=skip_after_header,
        skip_rows=skip_rows or None,
        keep_rows=keep_rows or None,
        skip_if_blank=skip_if_blank,
        fill_merged=fill_merged,
        use_labels=use_labels or None,
        use_codes=use_codes or None,
        row_names=row_names or None,
        trailing_delimiters=trailing_delimiters or None,
        sheet=sheet,
        quoting=quoting,
        decimal=decimal,
        thousands=thousands,
        missing=missing or None,
    )
    model = Model.load(model_path, name)
    predictions = predict_file(model, data_path, id_column, read, times or None)
    for column_name, row_count in predictions.undeclared_counts.items():
        output.print_message(
            f"Column {column_name!r} has an undeclared value in {row_count:,} of {len(predictions.values):,} rows. "
            "The model treats it as missing."
        )
    columns = _build_prediction_columns(model, predictions, id_column, times or ())
    if output_format == OutputFormat.csv:
        output.print_csv_table(ResultTable.from_columns(columns))
        return
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if output_format == OutputFormat.json:
        output.print_json({"rows": rows})
    elif rows:
        print(render_text([ResultTable.from_records(rows, significant_digits=4)]))
    else:
        print("The table has no rows.")


def save_declared_models(study_path: Path, study_name: str, results: Mapping[str, object]) -> None:
    """Write each model in `results` beside the study file. The prefix `study_name` keeps two studies' files apart."""
    for name, result in results.items():
        if isinstance(result, Model):
            _save_model(result, study_path.with_name(f"{study_name}.{_build_model_file_name(name)}"))


def _build_prediction_columns(
    model: Model, predictions: FilePredictions, id_column: str | None, times: Sequence[float]
) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {}
    if times:
        for time, values in zip(times, predictions.values.T, strict=True):
            columns[f"S({time:g})"] = _replace_nan(values)
    elif isinstance(model.fitted, FittedClassifier | FittedOrdinal):
        classes = model.fitted.classes
        columns["prediction"] = [classes[index] for index in predictions.values.argmax(axis=1)]
        for label, values in zip(classes, predictions.values.T.tolist(), strict=True):
            columns[f"P({format_value(label)})"] = values
    else:
        columns["prediction"] = _replace_nan(predictions.values)
    key_columns: dict[str, list[Any]] = {"row": list(range(1, len(predictions.values) + 1))}
    if id_column is not None and predictions.ids is not None:
        is_reserved = id_column in key_columns or id_column in columns
        key_columns[f"input_{id_column}" if is_reserved else id_column] = predictions.ids
    return key_columns | columns


def _replace_nan(values: Float64Array) -> list[float | None]:
    """Return `values` with None for NaN, which a missing exposure or stratum gives."""
    return [None if math.isnan(value) else value for value in values.tolist()]


def _parse_reference(text: str) -> tuple[str, str]:
    column, separator, value = text.partition("=")
    if not separator:
        raise InputError(f"--reference takes COLUMN=VALUE, such as arm=placebo, not {text!r:.60}.")
    return column.strip(), value.strip()


def _get_stored_model(study: Study, name: str) -> Model:
    result = study.result(name)
    if not isinstance(result, Model):
        raise InputError(f"The release {name!r:.60} is not a regression model. Use veilsum show.")
    return result


def _build_model_file_name(release_name: str) -> str:
    """Percent-encode `release_name`, so that distinct names give distinct files within one directory."""
    unsafe_pattern = r"^." if is_windows_device_name(release_name) else r"[^\w -]"
    return re.sub(unsafe_pattern, lambda match: f"%{ord(match[0]):02X}", release_name) + ".model.json"


def _save_model(model: Model, path: Path) -> None:
    model.save(path)
    output.print_message(f"Wrote the model to {path}.")
