"""Size of the privacy-critical code, in lines excluding blanks, comments, docstrings and imports."""

import ast
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import veilsum
from benchmarks.harness import Row

PACKAGE_DIRECTORY = Path(veilsum.__file__).parent
# Each component maps to space-separated glob patterns, relative to the package.
CORE_COMPONENTS = {
    "noise and accounting": (
        "noise/*.py accounting/budget.py accounting/gaussian.py accounting/joint.py analyses/joint.py"
    ),
    "plans, trust models and the ledger": (
        "plan.py trust.py ledger/*.py protocol/executor.py analyses/base.py analyses/query/planner.py "
        "analyses/query/measurement_plan.py"
    ),
    "clipping and summing rows": (
        "aggregates/base.py aggregates/grouped.py aggregates/grouping.py data/dataset.py sql/compiler.py"
    ),
    "site protocol and secure aggregation client": (
        "protocol/site.py protocol/authorization.py protocol/dependencies.py protocol/receipts.py "
        "protocol/resumption.py protocol/replay.py protocol/recovery.py "
        "protocol/messages.py config/overrides.py secagg/client.py secagg/crypto.py secagg/messages.py"
    ),
}
OTHER_COMPONENTS = {
    "approvals, the console and enrollment": (
        "transport/site_service.py transport/request_store.py transport/request_summary.py "
        "transport/enrollment.py console/server.py"
    ),
    "loading files and databases": "data/**/*.py sql/builder.py",
    "contribution bounds, partition selection and quantiles": (
        "aggregates/contribution_bounds.py aggregates/privacy_units.py aggregates/quantiles.py data/unit_ids.py"
    ),
    "joins and subqueries by person": (
        "sql/relation_compiler.py aggregates/relational.py aggregates/prefix_selection.py"
    ),
    "regression and neural networks": (
        "aggregates/**/*.py accounting/dpsgd.py accounting/pld.py analyses/neural/planner.py"
    ),
    "synthetic data": "aggregates/marginals.py analyses/synthesis/planner.py",
    "enclaves": (
        "protocol/enclave.py protocol/sealing.py protocol/aggregation.py secagg/server.py "
        "attestation/*.py config/enclave.py"
    ),
    "surveys": "survey/*.py accounting/shuffle.py",
}
COMPONENTS = CORE_COMPONENTS | OTHER_COMPONENTS


def run() -> Iterator[Row]:
    line_counts: Counter[str] = Counter()
    for path, component in assign_files_to_components().items():
        line_counts[component] += count_code_lines(path)
    for component, patterns in COMPONENTS.items():
        yield Row(component, f"{line_counts[component]:,} lines", patterns)
    core_line_count = sum(line_counts[component] for component in CORE_COMPONENTS)
    package_line_count = sum(map(count_code_lines, PACKAGE_DIRECTORY.rglob("*.py")))
    yield Row("row-level statistics across sites, after loading", f"{core_line_count:,} lines")
    yield Row("all of the above", f"{line_counts.total():,} lines")
    yield Row("the whole package", f"{package_line_count:,} lines")


def assign_files_to_components() -> dict[Path, str]:
    """Map each file to the first component that lists its exact path, or else the first whose wildcard matches."""
    entries = [
        (component, pattern) for component, patterns in COMPONENTS.items() for pattern in patterns.split()
    ]
    components_by_path: dict[Path, str] = {}
    for component, pattern in sorted(entries, key=lambda entry: "*" in entry[1]):
        paths = list(PACKAGE_DIRECTORY.glob(pattern))
        if not paths:
            raise FileNotFoundError(f"The pattern {pattern!r} of {component!r} matches no file. Update it.")
        for path in paths:
            components_by_path.setdefault(path, component)
    return components_by_path


def count_code_lines(path: Path) -> int:
    """Return the number of lines in `path` that are not blank, comments, docstrings or imports."""
    source = path.read_text("utf-8")
    excluded_lines: set[int] = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom) or (
            isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)  # A docstring.
        ):
            excluded_lines.update(range(node.lineno, node.end_lineno + 1))
    return sum(
        1
        for line_number, line in enumerate(map(str.strip, source.splitlines()), 1)
        if line and not line.startswith("#") and line_number not in excluded_lines
    )
