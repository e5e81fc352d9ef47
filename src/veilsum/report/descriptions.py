"""Describe a request in the words of a protocol or a paper. The ethics application and the manuscript share these."""

from collections.abc import Iterable, Mapping
from typing import Any

from veilsum.config.requests import Request
from veilsum.config.validation import get_encoded_fields
from veilsum.results.labels import Labels

# By request tag. An analysis that is not listed is shown by its tag.
ANALYSIS_TITLES = {
    "sql": "Query",
    "find": "Private bounds estimation",
    "table1": "Table 1",
    "chi_square": "Chi-square test",
    "t_test": "t-test",
    "proportion_test": "Test of proportions",
    "mann_whitney": "Mann–Whitney test",
    "treatment_effect": "Treatment effect",
    "survival": "Survival curves",
    "logistic": "Logistic regression",
    "linear": "Linear regression",
    "poisson": "Poisson regression",
    "ordinal": "Proportional-odds regression",
    "cox": "Cox regression",
    "evaluation": "Model evaluation",
    "torch": "Neural network",
    "fedavg": "Federated neural network",
    "synthesis": "Synthetic data",
}

# By request tag: the sentence that describes it. A field in braces stands for the labels of the columns that it names.
_SENTENCES = {
    "table1": "Summary statistics of {columns}",
    "chi_square": "A chi-square test of the association between {first} and {second}",
    "t_test": "Welch's t-test of the mean of {column}",
    "proportion_test": "A score test of the proportion with {column}",
    "mann_whitney": "A Mann–Whitney test of {column}",
    "treatment_effect": "The risk difference, risk ratio and odds ratio of {outcome} by {treatment}",
    "survival": "Kaplan–Meier estimates of the time to {event}",
    "logistic": "Logistic regression of {target} on {features}",
    "linear": "Linear regression of {target} on {features}",
    "poisson": "Poisson regression of {target} on {features}",
    "ordinal": "Proportional-odds regression of {target} on {features}",
    "cox": "Cox regression of the time to {event} on {features}",
}
# By field: the clause that it adds, if it is set.
_CLAUSES = {
    "by": ", by {by}",
    "exposure": ", with {exposure} as the exposure",
    "strata": ", stratified by {strata}",
    "subgroups": ", overall and within subgroups of {subgroups}",
}
_OPERATOR_SIGNS = {"<>": "≠", "!=": "≠", "<=": "≤", ">=": "≥"}


def get_analysis_title(request: Request) -> str:
    """Return the name of the kind of analysis that `request` asks for."""
    return ANALYSIS_TITLES.get(request.get_tag(), request.get_tag())


def describe_request(request: Request, labels: Labels) -> str:
    """Return a noun phrase that says what `request` estimates, and from which rows."""
    fields = get_encoded_fields(request)
    tag = request.get_tag()
    if tag == "sql":
        return f"The query {' '.join(fields['sql'].split())}"
    if tag == "evaluation":
        model = fields["model"]
        name = f"“{model}”" if isinstance(model, str) else f"of {_format_columns(model.target, labels)}"
        text = f"The predictive performance of the model {name}"
    elif tag == "find":
        text = (
            f"A search for the {fields['find']} of {_format_columns(fields['column'] or 'a person', labels)}"
        )
    elif tag in _SENTENCES:
        template = _SENTENCES[tag] + "".join(clause for key, clause in _CLAUSES.items() if fields.get(key))
        text = template.format_map(_ColumnFields(fields, labels))
    else:
        text = get_analysis_title(request)
    return text + describe_filter(request)


def describe_filter(request: Request) -> str:
    """Return a clause that states the filter of `request`, or an empty string if it has none."""
    where = getattr(request, "where", None)
    if not where:
        return ""
    return ", among those with " + " ".join(_OPERATOR_SIGNS.get(token, token) for token in where.split())


def format_inline_label(column_name: str, labels: Labels) -> str:
    """Return a column's label for the middle of a sentence. An ordinary first word loses its capital."""
    label = labels.get_label(column_name)
    first_word = label.partition(" ")[0]
    is_ordinary = label != column_name and first_word[1:].isalpha() and first_word[1:].islower()
    return label[0].lower() + label[1:] if is_ordinary else label


def format_inline_phrase(phrase: str) -> str:
    """Return a description of an analysis for the middle of a sentence."""
    is_name = phrase.startswith(("Cox", "Kaplan", "Mann", "Poisson", "Welch"))
    return phrase if is_name else phrase[:1].lower() + phrase[1:]


def join_phrases(phrases: Iterable[str]) -> str:
    """Return text such as "a, b and c"."""
    *others, last = list(phrases) or [""]
    return f"{', '.join(others)} and {last}" if others else last


def _format_columns(names: str | Iterable[str], labels: Labels) -> str:
    """Return the labels of columns. A name such as "a:b" is an interaction, unless it is a column with a label."""

    def format_name(name: str) -> str:
        parts = name.split(":") if labels.get_label(name) == name else [name]
        return " × ".join(format_inline_label(part, labels) for part in parts)

    return join_phrases(map(format_name, [names] if isinstance(names, str) else names))


class _ColumnFields:
    """Gives `str.format_map` the labels of the columns that each field of a request names."""

    def __init__(self, fields: Mapping[str, Any], labels: Labels) -> None:
        self._fields = fields
        self._labels = labels

    def __getitem__(self, key: str) -> str:
        return _format_columns(self._fields[key], self._labels)
