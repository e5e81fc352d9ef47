"""`python -m benchmarks [NAME ...]` runs the named benchmarks, or all, and prints Markdown tables."""

import importlib
import sys

from benchmarks.harness import BENCHMARK_DIRECTORY, isolate_spending_record


def list_benchmarks() -> list[str]:
    """Return the names of the modules that define `run`, without importing them."""
    return sorted(
        path.stem for path in BENCHMARK_DIRECTORY.glob("*.py") if "\ndef run(" in path.read_text("utf-8")
    )


def main() -> None:
    available_names = list_benchmarks()
    requested_names = sys.argv[1:] or available_names
    if unknown_names := sorted(set(requested_names) - set(available_names)):
        sys.exit(
            f"No benchmark is named {', '.join(unknown_names)}. Choose from {', '.join(available_names)}."
        )
    for name in requested_names:
        print(f"\n## {name}\n\n| task | veilsum | compared with | ratio |\n|---|---|---|---|")
        with isolate_spending_record():
            for row in importlib.import_module(f"benchmarks.{name}").run():
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
