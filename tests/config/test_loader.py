"""Loading a study file: inferred bounds, and the error for each invalid setting."""

import datetime

import pytest

from tests import studies
from veilsum import Study, StudyError
from veilsum.analyses import registry


def load_columns(tmp_path, declarations):
    return registry.load_study_config(studies.write_study(tmp_path, columns=declarations)).columns


def test_bounds_and_labels_are_inferred_from_declarations(tmp_path):
    columns = load_columns(
        tmp_path,
        """
        twice = { sql = "2 * shifted" }
        shifted = { sql = "AGE - gain" }
        age = { min = 20, max = 100 }
        gain = { min = -5, max = 1.5 }
        band = { sql = "age", bins = [20, 40.5, 100] }
        stage = { sql = "CASE WHEN age < 50 THEN 'young' ELSE 'old' END" }
        seen = { min = 2020-01-01, max = 2024-12-31 }
        """,
    )
    assert columns["twice"].bounds == (37, 210)
    assert columns["band"].labels == ("[20, 40.5)", "[40.5, 100]")
    assert columns["stage"].labels == ("young", "old")
    assert columns["seen"].dates == (datetime.date(2020, 1, 1), datetime.date(2024, 12, 31))


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ("{ min = nan, max = 1 }", "finite"),
        ("{ min = 0, max = inf }", "finite"),
        ("{ min = 5, max = 1 }", "must be below"),
        ("{ min = 1, max = 1 }", "must be below"),
        ("{ min = 9007199254740992, max = 9007199254740993 }", "must be below"),
        ("{ min = 1 }", "both min and max"),
        ('{ min = "0", max = "1" }', "without quotes"),
        ("{ mni = 0, max = 1 }", "Did you mean 'min'"),
        ("{ values = [] }", "from 1 to"),
        ('{ values = ["a", " A"] }', "twice"),
        ("{ values = [1, 1.0] }", "twice"),
        ('{ values = [1, "a"] }', "must be a number"),
        ('{ values = ["a"], recode = { b = "c" } }', "undeclared value"),
        ("{ bins = [3, 2] }", "increasing"),
        ('{ sql = "x + 1" }', "from itself"),
        ('{ sql = "y" }', "no column 'y'"),
        ('{ type = "float" }', "no choice 'float'"),
        ("3", "must be a table"),
    ],
)
def test_invalid_column_declaration_is_rejected(tmp_path, declaration, message):
    with pytest.raises(StudyError, match=message):
        load_columns(tmp_path, f"x = {declaration}")


def test_derived_expression_size_is_limited(tmp_path):
    chain = "\n".join(f'c{index + 1} = {{ sql = "c{index} + c{index}" }}' for index in range(50))
    with pytest.raises(StudyError, match="Simplify"):
        load_columns(tmp_path, "c0 = { min = 0, max = 1 }\n" + chain)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[budget]", "[budgte]", "Did you mean 'budget'"),
        ("epsilon = 1e12", "epsilon = nan", "finite"),
        ("epsilon = 1e12", "epsilon = 0", "between"),
        ("epsilon = 1e12", "epsilon = 1\ndelta = 1", "delta"),
        ("epsilon = 1e12", "epsilon = ", "not valid TOML"),
        ('name = "t"', 'name = "../t"', "ledger file"),
        ('unit = "row"', "", "needs the key unit"),
        ('unit = "row"', 'unit = "row"\ndata = "x.csv"', "not both"),
        ("sites_per_person = 1", "", "State sites_per_person"),
        ("sites_per_person = 1", "sites_per_person = 0", "State sites_per_person"),
        ("[trust]", '[trust]\nmodel = "central"', "does not fit"),
        ("[trust]", "[trust]\ncolluders = 3", "colluders"),
        ("[trust]", "[trust]\ndropouts = 1", "dropouts"),
        ("s1.csv", "./s0.csv", "count twice"),
        ('"s1.csv"', '"s0.csv"\nwhere = "age > 1"', "count twice"),
        ("s1.csv", "postgresql://me:secret@localhost/db", "holds a password"),
        ('unit = "row"', 'unit = { column = "id" }', "needs the key max_rows"),
        ("min = 20,", "min = 20, max_total = 9,", "bounds a person"),
        ("[sites.s1]", "[sites.S0]", "only in case"),
        ("[budget]", '[read]\nencoding = "utf-9"\n[budget]', "no encoding"),
        ("[budget]", '[releases.x]\nsql = "SELECT 1"\ndelta = 1e-7\n[budget]', "delta but no epsilon"),
        ("[budget]", '[releases.x]\nsql = "SELECT 1"\nepsilom = 1\n[budget]', "Did you mean 'epsilon'"),
        ("[budget]", '[releases.x]\nmodel = "logistc"\n[budget]', "Did you mean 'logistic'"),
    ],
)
def test_invalid_study_file_is_rejected(tmp_path, old, new, message):
    path = studies.write_study(tmp_path, sites=3)
    studies.replace_in_file(path, old, new)
    with pytest.raises(StudyError, match=message):
        Study.load(path)


def test_file_with_bom_and_crlf_loads(tmp_path):
    path = studies.write_study(tmp_path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Study.load(path).name == "t"


def test_missing_file_error_names_file(tmp_path):
    with pytest.raises(StudyError, match=r"none\.toml.*cannot be opened"):
        Study.load(tmp_path / "none.toml")
