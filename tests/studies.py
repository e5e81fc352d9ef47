"""Helpers that write small studies to disk, for tests of the public API and the command line."""

import csv
import itertools
import subprocess
import sys
import tomllib

import veilsum

COLUMNS = """
age = { min = 20, max = 100 }
gain = { min = -50, max = 10 }
kind = { values = ["a", "b"] }
grade = { values = [1, 2, 3] }
band = { sql = "age", bins = [20, 40, 60, 100] }
old = { sql = "age >= 65" }
free = { type = "number" }
"""
ROWS = {
    "age": [30, 50, 70, 150, None, 45],
    "gain": [-10, 5, -70, 0, 1, None],
    "kind": ["a", "B ", "a", "other", None, "b"],
    "grade": [1, 2, 2, 3, 9, None],
    "free": [1, 2, 3, 4, 5, 6],
}
HUGE_EPSILON = 1e9
SIMULATED = '[enclave]\nplatform = "simulated"'
ROW_UNIT = '"row"'
_study_counter = itertools.count()


def write_csv(path, columns):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns.keys(), *zip(*columns.values(), strict=True)])


def write_study(
    parent_directory,
    *,
    rows=ROWS,
    columns=COLUMNS,
    budget="epsilon = 1e12",
    sites=0,
    trust="",
    extra="",
    unit=None,
):
    """Write a study to a new subdirectory of `parent_directory`, and return the path of its study file.

    `rows` maps each header to its cells. If `sites` is positive, the rows are distributed round-robin to the sites
    s0, s1, …. `columns`, `budget`, `trust` and `unit` are TOML fragments, and `extra` is appended to the file.
    """
    directory = parent_directory / f"study{next(_study_counter)}"
    directory.mkdir()
    # 1e12 is the maximum ε, and fallback_epsilon must exceed the budget's ε.
    if "fallback_epsilon = 1e12" in trust:
        budget = budget.replace("epsilon = 1e12", "epsilon = 5e11")
    text = f'name = "t"\nunit = {unit or ROW_UNIT}\n'
    if sites:
        text += f"[trust]\n{trust}\n"
        if "sites_per_person" not in trust:
            text += "sites_per_person = 1\n"
    else:
        write_csv(directory / "data.csv", rows)
        text += 'data = "data.csv"\n'
    for index in range(sites):
        site_rows = {name: cells[index::sites] for name, cells in rows.items()}
        write_csv(directory / f"s{index}.csv", site_rows)
        text += f'[sites.s{index}]\ndata = "s{index}.csv"\n{format_site_confirmations(site_rows, columns)}'
    path = directory / "study.toml"
    path.write_text(f"{text}[budget]\n{budget}\n[columns]\n{columns}\n{extra}\n", encoding="utf-8")
    return path


def format_site_confirmations(rows, columns):
    """Return the keys with which a site starts although `rows` is empty, or has only undeclared values in a column."""
    if not any(map(len, rows.values())):
        return "allow_empty = true\n"
    names = []
    for name, declaration in tomllib.loads(columns).items():
        texts = {str(cell).strip().lower() for cell in rows.get(name, ()) if cell is not None}
        declared_texts = {str(value).lower() for value in declaration.get("values", ())}
        if texts and declared_texts and not texts & declared_texts:
            names.append(name)
    return f"allow_undeclared = {names}\n" if names else ""


def load_study(parent_directory, **options):
    return veilsum.Study.load(write_study(parent_directory, **options))


def replace_in_file(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert old in text
    path.write_text(text.replace(old, new), encoding="utf-8")


def run_command(*arguments, **options):
    """Run `veilsum` with `arguments` in a subprocess. `options` are passed to `subprocess.run`."""
    command = [sys.executable, "-m", "veilsum", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, encoding="utf-8", timeout=120, **options)


# The arguments of `write_study` that select each trust model.
TRUST_MODELS = {
    "central": {},
    "local": {"sites": 3, "trust": 'model = "local"'},
    "distributed": {"sites": 3},
    "enclave": {"sites": 3, "trust": f'model = "enclave"\nsites_per_person = 1\n{SIMULATED}'},
    "layered": {
        "sites": 3,
        "trust": f'model = "layered"\nfallback_epsilon = 1e12\nsites_per_person = 1\n{SIMULATED}',
    },
}
