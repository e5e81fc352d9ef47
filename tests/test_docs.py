"""Run the code examples in the documentation, and check its links."""

import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import veilsum
from scripts.generate_api_reference import render_reference
from tests import studies
from tests.conftest import require_torch

ROOT = Path(__file__).resolve().parents[1]
PAGES = {page.name: page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
COLUMNS = """
age = { min = 20, max = 100 }
size = { min = 0, max = 100 }
income = { min = 0, max = 1e7 }
months = { min = 0, max = 120 }
died = { values = [false, true] }
fold = { values = [0, 1, 2, 3, 4] }
er = { values = ["Negative", "Positive"] }
subtype = { values = ["LumA", "LumB"] }
"""
SITES_TOML = "[trust]\nsites_per_person = 1\n[sites.a]\n[sites.b]\n"
# The first two need attestation hardware and a Spark cluster, so the tests of those packages cover their calls.
SEPARATELY_TESTED_PAGES = ("attestation.md", "databases.md", "tutorial.md")


def read_code_blocks(page):
    """Return the language and the source of each fenced code block of `page`."""
    return re.findall(r"^```(\w+)\n(.*?)^```", PAGES[page].read_text("utf-8"), re.DOTALL | re.MULTILINE)


def build_namespace(directory, page):
    """Return the variables that the examples of `page` assume, and write their files to `directory`."""
    rng = np.random.default_rng(0)
    row_count = 2000
    numeric_bounds = {"age": (20, 100), "size": (0, 100), "income": (1e4, 9e4), "months": (0, 120)}
    categories = {
        "died": [False, True],
        "fold": range(5),
        "er": ["Negative", "Positive"],
        "subtype": ["LumA", "LumB"],
    }
    rows = {name: rng.uniform(*bounds, row_count) for name, bounds in numeric_bounds.items()}
    rows |= {name: rng.choice(values, row_count) for name, values in categories.items()}
    study_path = studies.write_study(
        directory, rows=rows, columns=COLUMNS, budget="epsilon = 99\ndelta = 0.01"
    )
    study = veilsum.Study.load(
        shutil.copytree(study_path.parent, directory, dirs_exist_ok=True) / "study.toml"
    )
    frame = pd.DataFrame(rows)
    labels = rng.integers(0, 2, row_count)
    namespace = {
        "veilsum": veilsum,
        "study": study,
        "frame": frame,
        "X": frame[["age"]],
        "y": labels,
        "array": [1, 2],
    }
    if page == "surveys.md":
        namespace |= {
            "answers": ["tea"] * 10_000,
            "opted_in": ["tea", "mate"] * 200,
            "others": ["tea", "cola"] * 200,
        }
    if page == "neural-networks.md":
        images = rng.normal(size=(50, 64))
        image_labels = labels[:50]
        array_study_path = directory / "arrays.toml"
        array_study_path.write_text(
            'name = "a"\nunit = "row"\n[budget]\nepsilon = 99\ndelta = 0.01\n', encoding="utf-8"
        )
        array_study_path.with_name("sites.toml").write_text(
            array_study_path.read_text("utf-8") + SITES_TOML, encoding="utf-8"
        )
        namespace |= {
            "by_site": dict.fromkeys("ab", (images, image_labels)),
            "consortium": veilsum.Study.load("sites.toml"),
        }
        namespace |= {
            "images": images,
            "labels": image_labels,
            "study": veilsum.Study.load(array_study_path),
        }
    return namespace


@pytest.mark.parametrize("page", [page for page in PAGES if page not in SEPARATELY_TESTED_PAGES])
def test_page_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("*.ledger*"))
    namespace = None
    for language, text in read_code_blocks(page):
        if language == "toml":
            assert tomllib.loads(text)
        elif language == "python":
            require_torch("torch" in text)
            if namespace is None:
                namespace = build_namespace(tmp_path, page)
            exec(text, namespace)


def test_tutorial_runs_and_spends_the_budget(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for language, text in read_code_blocks("tutorial.md"):
        if language == "python":
            exec(text, namespace)
        elif language == "toml":
            Path(text.split()[1]).write_text(text, encoding="utf-8")
        else:
            for line in text.splitlines():
                process = studies.run_command(*shlex.split(line)[1:])
                assert process.returncode == 0, process.stderr
    assert veilsum.Study.load("five.toml").remaining.epsilon == 0


def test_layers_example_prints_four_configurations():
    script = ROOT / "examples/layers/run.py"
    output = subprocess.check_output([sys.executable, "-X", "utf8", script, "1"], encoding="utf-8")
    assert len(re.findall(r"\d\.\d{3} ± .*\d\.\d{3} ±", output)) == 4


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text("utf-8")):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in slugs, anchor


def test_api_reference_is_current():
    require_torch()
    assert (ROOT / "docs/reference.md").read_text("utf-8") == render_reference(), "Run make docs."
