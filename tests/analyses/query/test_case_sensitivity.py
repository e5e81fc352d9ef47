"""`case_sensitive = true`, from the cells of a file to the rows of a result."""

import pytest

from veilsum import DataError, QueryError, Study

STUDY_FILE = """
name = "genotypes"
unit = "row"
data = "data.csv"
budget = { epsilon = 1e12, delta = 0.01 }

[columns]
genotype = { values = ["BB", "Bb", "bb", "Na"], case_sensitive = true, recode = { het = "Bb", 2 = "BB" } }
free_text = { source = "genotype", type = "text", case_sensitive = true, missing = ["bB"] }
allele = { values = ["A", "a", "0", "NA"], case_sensitive = true, nullable = false }
lowercase = { source = "genotype", type = "text" }
dose = { source = "allele", min = 0, max = 2, case_sensitive = true, recode = { A = 2, a = 1 } }
filled = { sql = "COALESCE(genotype, 'BB')" }
grade = { sql = "IF(dose > 1, 'A', 'a')", case_sensitive = true }
"""
ROW_COUNTS = {"BB,A": 10, " Ｂb ,a": 20, "bb,0": 40, "het,a": 80, "HET,0": 160, "2.0,0": 320, "Na,0": 640}
ROW_COUNTS |= {"NA,0": 1280, "bB,NA": 2560}


@pytest.fixture
def study(tmp_path):
    lines = "".join(f"{line}\n" * row_count for line, row_count in ROW_COUNTS.items())
    (tmp_path / "data.csv").write_text(f"genotype,allele\n{lines}", encoding="utf-8")
    (tmp_path / "study.toml").write_text(STUDY_FILE)
    return Study.load(tmp_path / "study.toml")


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("genotype = 'bb'", 40),
        ("'Bb' = genotype", 100),
        ("genotype <> 'BB'", 780),
        ("genotype IN ('BB', 'Na')", 970),
        ("free_text = 'Bb'", 20),
        ("free_text IS NULL", 4480),
        (f"free_text IN ('HET', {', '.join(repr(f'x{index}') for index in range(40))})", 160),
        ("free_text = genotype", 70),
        ("lowercase = 'BB'", 2630),
        ("dose = 1", 100),
        ("allele = 'a'", 100),
        ("filled = 'BB'", 4330),
        ("grade = 'A'", 10),
    ],
)
def test_where_matches_case(study, condition, expected):
    (row,) = study.query(f"SELECT COUNT(*) AS n FROM data WHERE {condition}", epsilon=1e9).rows
    assert row["n"] == expected


@pytest.mark.parametrize(
    ("key", "having", "expected"),
    [
        ("genotype", "n > 0", {"BB": 330, "Bb": 100, "bb": 40, "Na": 640, None: 4000}),
        ("genotype", "k = 'Bb' OR k IN ('bb')", {"Bb": 100, "bb": 40}),
        ("grade", "n > 0", {"A": 10, "a": 5100}),
        ("IF(genotype = 'Bb', 'Bb', 'bb')", "n > 0", {"Bb": 100, "bb": 5010}),
        ("free_text", "k <> '2.0'", {"BB": 10, "Bb": 20, "bb": 40, "het": 80, "HET": 160}),
    ],
)
def test_groups_keep_case(study, key, having, expected):
    sql = f"SELECT {key} AS k, COUNT(*) AS n FROM data GROUP BY k HAVING {having}"
    rows = study.query(sql, epsilon=1e6, delta=1e-6 if key == "free_text" else 0).rows
    assert {row["k"]: row["n"] for row in rows} == expected


@pytest.mark.parametrize(
    ("condition", "message"),
    [("genotype = 'bB'", "not a declared value"), ("genotype = lowercase", "case_sensitive = true")],
)
def test_case_mismatch_is_rejected(study, condition, message):
    with pytest.raises(QueryError, match=message):
        study.query(f"SELECT COUNT(*) FROM data WHERE {condition}", epsilon=1)


def test_recode_keys_that_differ_only_in_case_stop_the_load_but_not_the_study(tmp_path):
    (tmp_path / "rows.csv").write_text("gene\nBB\nBb\n")
    columns = {"gene": {"values": [0, 1], "recode": {"BB": 0, "Bb": 1}}}
    config = {"name": "t", "unit": "row", "data": "rows.csv", "budget": {"epsilon": 1}, "columns": columns}
    study = Study.from_dict(config, directory=tmp_path)
    with pytest.raises(DataError, match="add case_sensitive = true"):
        study.count(epsilon=1)
    assert study.charges == []
