"""Generate the API reference from docstrings: `python -m scripts.generate_api_reference > docs/reference.md`."""

import annotationlib
import functools
import inspect
import pkgutil
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

MAX_SIGNATURE_WIDTH = 110

# The objects of each section, as `pkgutil.resolve_name` takes them.
SECTIONS = {
    "Studies": ["veilsum:Study"],
    "Results": [
        "veilsum.results.base:ReleaseResult",
        "veilsum:Result",
        "veilsum:Finding",
        "veilsum.analyses.synthesis.result:SyntheticData",
        "veilsum.analyses.query.explanation:Explanation",
        "veilsum.analyses.table1:Table1",
        "veilsum.analyses.hypothesis_tests:ChiSquareTest",
        "veilsum.analyses.hypothesis_tests:TwoSampleTest",
        "veilsum.analyses.survival.result:SurvivalCurves",
        "veilsum:Model",
        "veilsum.analyses.regression.evaluation:EvaluationResult",
    ],
    "PyTorch": [
        "veilsum.torch:train",
        "veilsum.torch:federated_averaging",
        "veilsum.torch:freeze_batch_norm",
        "veilsum.torch:convert_batch_norm",
        "veilsum.torch:TrainedNetwork",
    ],
    "scikit-learn estimators": ["veilsum:LogisticRegression", "veilsum:LinearRegression"],
    "Planning, reports and audits": [
        "veilsum.threats:plan",
        "veilsum.threats:advise",
        "veilsum.report:write",
        "veilsum.report:write_manuscript",
        "veilsum.audit:run",
    ],
    "Surveys": ["veilsum:Survey", "veilsum.survey:Device", "veilsum.survey:curate", "veilsum.survey:blend"],
    "Mechanisms and accounting": [
        "veilsum:laplace",
        "veilsum:gaussian",
        "veilsum.secagg:simulate",
        "veilsum.accounting:sgd_epsilon",
        "veilsum.accounting:sgd_noise_multiplier",
        "veilsum.accounting:shuffled_epsilon",
        "veilsum.attestation:verify",
    ],
}

_SECTION_HEADING = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n", re.MULTILINE)
_EXTENSION_METHODS = ("build_blocks", "build_detail_blocks")


def format_docstring(docstring: str) -> str:
    """Convert a Google-style docstring to Markdown."""
    description, *sections = _SECTION_HEADING.split(inspect.cleandoc(docstring))
    paragraphs = [description.strip()]
    for heading, body in zip(sections[::2], sections[1::2], strict=True):
        text = textwrap.dedent(body).strip()
        if heading in ("Returns", "Yields"):
            paragraphs.append(f"**{heading}:** {' '.join(text.split())}")
        else:
            items = re.sub(r"^(\S[^:\n]*):", r"- `\1`:", re.sub(r"\n +", " ", text), flags=re.MULTILINE)
            paragraphs += [f"**{heading}:**", items]
    return "\n\n".join(paragraphs)


def format_signature(name: str, function: Callable[..., Any]) -> str:
    """Return the signature of `function`, without `self`, as a code block."""
    signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "self"]
    text = name + signature.replace(parameters=parameters).format(quote_annotation_strings=False)
    # Wrap only between parameters, by making the other spaces non-breaking.
    unbreakable = re.sub(r"(?<!,) ", "\xa0", text)
    wrapped = textwrap.fill(
        unbreakable, MAX_SIGNATURE_WIDTH, subsequent_indent="    ", break_on_hyphens=False
    )
    return f"```\n{wrapped.replace('\xa0', ' ')}\n```"


def describe_class(cls: type, listed_classes: list[type]) -> Iterator[str]:
    """Yield a paragraph for each documented public member of `cls` that no other class in `listed_classes` shows."""
    shown_elsewhere = {base for other in listed_classes if other in cls.__mro__[1:] for base in other.__mro__}
    seen_names = set(_EXTENSION_METHODS)
    for base in cls.__mro__:
        if base in shown_elsewhere or not base.__module__.startswith("veilsum"):
            continue
        for name in vars(base):
            member = getattr(cls, name, None)
            if name.startswith("_") or name in seen_names or not getattr(member, "__doc__", None):
                continue
            seen_names.add(name)
            if isinstance(member, property | functools.cached_property):
                yield f"#### `{cls.__name__}.{name}`"
            elif inspect.isfunction(member) or inspect.ismethod(member):
                yield f"#### `{cls.__name__}.{name}`"
                yield format_signature(name, member)
            else:
                continue
            yield format_docstring(member.__doc__ or "")


def render_reference() -> str:
    """Return the page as Markdown."""
    objects = {path: pkgutil.resolve_name(path) for paths in SECTIONS.values() for path in paths}
    classes = [value for value in objects.values() if isinstance(value, type)]
    paragraphs = [
        "# API reference",
        "Generated from the docstrings by `make docs`. [Python and the command line](api.md) is the overview.",
    ]
    for title, paths in SECTIONS.items():
        paragraphs.append(f"## {title}")
        for path in paths:
            module_name, _, name = path.partition(":")
            value = objects[path]
            is_exported = module_name.count(".") <= 1
            paragraphs.append(f"### `{module_name}.{name}`" if is_exported else f"### `{name}`")
            if not isinstance(value, type):
                paragraphs.append(format_signature(name, value))
            paragraphs.append(format_docstring(value.__doc__))
            if isinstance(value, type):
                paragraphs += describe_class(value, classes)
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    sys.stdout.buffer.write(render_reference().encode())
