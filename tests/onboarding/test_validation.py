"""Tests of the diagnostics that `veilsum check` reports."""

import polars as pl
import pytest

import veilsum
from tests import studies
from veilsum.analyses import registry
from veilsum.config.schema import ReadOptions
from veilsum.errors import DataError, InputError
from veilsum.onboarding import template, validation


def run_check(path, **options):
    """Return the diagnostics for the study at `path` by (subject, kind), or by (site, subject, kind) for a site."""
    diagnostics = {}
    for diagnostic in validation.check_study(registry.load_study_config(path), **options):
        key = (
            (diagnostic.subject, diagnostic.kind)
            if diagnostic.site is None
            else (diagnostic.site, diagnostic.subject, diagnostic.kind)
        )
        diagnostics[key] = diagnostic
    return diagnostics


def get_counts(diagnostics):
    return {key: diagnostic.count for key, diagnostic in diagnostics.items() if diagnostic.count is not None}


def test_counts_are_exact_and_no_ledger_is_created(tmp_path):
    path = studies.write_study(tmp_path)
    assert get_counts(run_check(path)) == {
        ("table", "rows"): 6,
        **{(name, "missing"): 1 for name in ("age", "gain", "kind", "grade", "band", "old")},
        ("age", "clipped above"): 1,
        ("gain", "clipped below"): 1,
        ("kind", "undeclared"): 1,
        ("grade", "undeclared"): 1,
        ("band", "outside bins"): 1,
    }
    assert sorted(entry.name for entry in path.parent.iterdir()) == ["data.csv", "study.toml"]


def test_dates_out_of_range_are_counted(tmp_path):
    rows = {"seen": ["2019-12-31", "2020-01-01", "2020-12-31", "2021-01-01"]}
    path = studies.write_study(tmp_path, rows=rows, columns="seen = { min = 2020-01-01, max = 2020-12-31 }")
    assert run_check(path)["seen", "outside dates"].count == 2


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_unreadable_cells_are_counted_and_other_columns_checked(tmp_path, suffix):
    rows = {
        "a": ["?", "?", "1", "NA"],
        "b": ["5%", "2", "3", "4"],
        "d": ["2020-02-30", "x", "", ""],
        "c": ["9"] * 4,
    }
    columns = 'a = {min=0,max=5}\nb = {min=0,max=5}\nd = {type="date"}\nc = {min=0,max=5}\ne = {sql="a + c"}'
    path = studies.write_study(tmp_path, columns=columns)
    data_path = tmp_path / f"rows.{suffix}"
    getattr(pl.DataFrame(rows), f"write_{suffix.replace('jsonl', 'ndjson')}")(data_path)
    diagnostics = run_check(path, data=str(data_path))
    assert get_counts(diagnostics) == {
        ("a", "unreadable"): 2,
        ("b", "unreadable"): 1,
        ("d", "unreadable"): 2,
        ("table", "rows"): 4,
        ("c", "clipped above"): 4,
    }
    assert diagnostics["a", "unreadable"].fix.endswith('missing = ["?"]')
    assert diagnostics["b", "unreadable"].fix.endswith("""set suffix = "%" for the column 'b'.""")


def test_recode_is_suggested_only_for_typos(tmp_path):
    rows = {"k": ["Positve", "positve ", "Positve", "?", "female", "stage 3", "male"]}
    path = studies.write_study(
        tmp_path, rows=rows, columns='k = { values = ["Positive", "male", "stage 2"] }'
    )
    diagnostic = run_check(path)["k", "undeclared"]
    assert (diagnostic.count, diagnostic.detail[:13]) == (6, '"Positve" (3)')
    suggested_settings = diagnostic.fix.partition("add ")[2]
    assert suggested_settings == 'recode = { Positve = "Positive" }, missing = ["?"]'
    studies.replace_in_file(path, "] }", f"], {suggested_settings} }}")
    assert run_check(path)["k", "undeclared"].count == 2


def test_isolated_value_spikes_are_reported(tmp_path):
    rows = {"coded": [0] * 20 + [999] * 10 + [50] * 70, "smooth": [0, 1, 2, 3] * 25, "flag": [0] * 99 + [1]}
    columns = "coded = {min=0,max=100}\nsmooth = {min=0,max=100}\nflag = {min=0,max=1}"
    diagnostics = validation.check_study(
        registry.load_study_config(studies.write_study(tmp_path, rows=rows, columns=columns))
    )
    spikes = [
        (diagnostic.subject, diagnostic.count, diagnostic.fix.partition("add ")[2])
        for diagnostic in diagnostics
        if diagnostic.kind == "pile"
    ]
    assert spikes == [("coded", 20, "missing = [0]"), ("coded", 10, "missing = [999]")]


def test_contribution_bound_diagnostics(tmp_path):
    rows = {"id": list("aaaabbc"), "x": [10] * 7, "y": [10] * 7, "k": list("pqrppqp"), "t": list("pqrsppp")}
    columns = 'x = {min=0,max=10}\ny = {min=0,max=10,max_total=10}\nk = {values=["p","q"]}\nt = {type="text"}'
    path = studies.write_study(tmp_path, rows=rows, columns=columns)
    studies.replace_in_file(path, '"row"', '{ column = "id", max_rows = 2, max_groups = 1 }')
    diagnostics = run_check(path)
    assert get_counts(diagnostics) == {
        ("table", "rows"): 7,
        ("table", "people"): 3,
        ("table", "people over max_rows"): 1,
        ("table", "rows over max_rows"): 2,
        ("y", "people over max_total"): 2,
        ("k", "undeclared"): 1,
        ("k", "people over max_groups"): 2,
        ("t", "people over max_groups"): 1,
    }
    assert [diagnostics[name, "total lost"].share for name in "xy"] == pytest.approx([2 / 7, 4 / 7], abs=1e-6)


def test_category_in_one_row_of_each_person_is_reported(tmp_path):
    rows = {"id": list("aaabb"), "sex": ["f", "", "", "m", ""], "ward": ["f", "m", "", "", ""]}
    columns = 'sex = {values=["f","m"]}\nward = {values=["f","m"]}'
    path = studies.write_study(tmp_path, rows=rows, columns=columns)
    studies.replace_in_file(path, '"row"', '{ column = "id", max_rows = 3 }')
    diagnostics = run_check(path)
    assert diagnostics["sex", "once per person"].count == 3
    assert ("ward", "once per person") not in diagnostics
    studies.replace_in_file(path, "sex = {", "sex = {per_unit=true,")
    assert ("sex", "once per person") not in run_check(path)


def test_each_release_and_the_budget_are_checked(tmp_path):
    queries = {"a": "COUNT(*)", "bad": "SUM(free)", "worse": "AVG(nothing)", "b": "AVG(age)"}
    extra = "".join(
        f'[releases.{name}]\nsql = "SELECT {aggregate} FROM data"\nepsilon = 0.6\n'
        for name, aggregate in queries.items()
    )
    diagnostics = run_check(studies.write_study(tmp_path, budget="epsilon = 1", extra=extra))
    assert [diagnostics[name, "release"].level for name in queries] == ["note", "error", "error", "note"]
    assert diagnostics["study", "budget"].level == "error"


def test_completed_releases_need_no_budget(tmp_path):
    extra = '[releases.a]\nsql = "SELECT COUNT(*) FROM data"\nepsilon = 1'
    path = studies.write_study(tmp_path, budget="epsilon = 1", extra=extra)
    veilsum.Study.load(path).run()
    assert run_check(path)["study", "budget"].level == "note"


def test_sites_are_checked_independently(tmp_path):
    path = studies.write_study(tmp_path, sites=3)
    (path.parent / "s1.csv").unlink()
    diagnostics = run_check(path)
    assert [diagnostics[site, "table", "rows"].count for site in ("s0", "s2")] == [2, 2]
    assert "no such file" in diagnostics["s1", "table", "cannot load"].detail
    site_diagnostics = run_check(path, site="s1", data=str(path.parent / "s0.csv"))
    assert {diagnostic.site for diagnostic in site_diagnostics.values()} == {"s1", None}
    assert not list(path.parent.glob("*ledger*"))
    with pytest.raises(InputError, match="--site NAME"):
        run_check(path, data="s0.csv")
    with pytest.raises(InputError, match="no site 's9'"):
        run_check(path, site="s9")


def test_deployed_site_checks_its_own_table(tmp_path):
    keys = [f'key = "ed25519:{digit * 64}"' for digit in "123"]
    extra = f'[coordinator]\nurl = "https://127.0.0.1:8443"\n[analysts.a]\n{keys[2]}'
    path = studies.write_study(tmp_path, sites=2, extra=extra)
    for site in range(2):
        studies.replace_in_file(path, f'data = "s{site}.csv"', keys[site])
    assert run_check(path, site="s0", data=str(path.parent / "s0.csv"))["s0", "table", "rows"].count == 3
    with pytest.raises(InputError, match="Pass --data"):
        run_check(path, site="s0")


def test_release_may_use_an_earlier_range(tmp_path):
    extra = '[releases.r]\nfind = "range"\ncolumn = "free"\nepsilon = 1\n'
    extra += '[releases.m]\nsql = "SELECT AVG(free) FROM data"\nusing = ["r"]\nepsilon = 1'
    diagnostics = run_check(studies.write_study(tmp_path, extra=extra))
    assert [diagnostics[name, "release"].detail for name in "rm"] == ["valid", "valid"]


HEART_HEADER = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num"
ADULT_HEADER = (
    "age,workclass,weight,education,years,marital,occupation,relation,race,sex,gain,loss,hours,country,income"
)


def check_public_dataset(data_path, directory, header=None, **columns):
    """Generate a study file for `data_path`, apply the TOML settings in `columns`, and return its diagnostics."""
    path = directory / "study.toml"
    if header:
        with pytest.raises(DataError, match="--header"):
            template.write_template(str(data_path), ReadOptions(), path)
    template.write_template(str(data_path), ReadOptions(header=header and tuple(header.split(","))), path)
    for name, settings in columns.items():
        studies.replace_in_file(path, f'\n{name} = {{ type = "text"', f"\n{name} = {{ {settings}")
    return run_check(path)


def test_metabric_dataset(shared, tmp_path):
    data_path = shared / "data/metabric/brca_metabric_clinical_data.tsv"
    er_settings = 'values = ["Negative", "Positive"]'
    diagnostics = check_public_dataset(
        data_path, tmp_path, er_status_measured_by_ihc=er_settings, tumor_size="min = 0, max = 100"
    )
    reference = pl.read_csv(data_path, separator="\t", null_values="NA", infer_schema_length=None)
    assert diagnostics["table", "rows"].count == 2509
    assert diagnostics["tumor_size", "missing"].count == reference["Tumor Size"].null_count()
    assert diagnostics["tumor_size", "clipped above"].count == (reference["Tumor Size"] > 100).sum()
    assert diagnostics["er_status_measured_by_ihc", "undeclared"].fix.endswith(
        'recode = { Positve = "Positive" }'
    )


@pytest.mark.parametrize(
    ("site", "row_count", "zero_count"),
    [("cleveland", 303, 0), ("hungarian", 294, 0), ("switzerland", 123, 123), ("va", 200, 49)],
)
def test_heart_dataset(shared, tmp_path, site, row_count, zero_count):
    data_path = shared / f"data/heart/processed.{site}.data"
    chol_settings = 'min = 0, max = 600, missing = ["?"]'
    diagnostics = check_public_dataset(
        data_path, tmp_path, HEART_HEADER, chol=chol_settings, sex="values = [0, 1]", ca="min = 0, max = 3"
    )
    assert diagnostics["table", "rows"].count == row_count
    assert ("sex", "clean") in diagnostics
    assert diagnostics["ca", "unreadable"].fix.endswith('missing = ["?"]')
    assert get_counts(diagnostics).get(("chol", "pile"), 0) == zero_count


@pytest.mark.parametrize(
    ("name", "row_count", "undeclared_count"), [("adult.data", 32561, 0), ("adult.test", 16281, 16281)]
)
def test_adult_dataset(shared, tmp_path, name, row_count, undeclared_count):
    diagnostics = check_public_dataset(
        shared / "data/adult" / name, tmp_path, ADULT_HEADER, income='values = ["<=50K", ">50K"]'
    )
    assert (diagnostics["table", "rows"].count, get_counts(diagnostics).get(("income", "undeclared"), 0)) == (
        row_count,
        undeclared_count,
    )
    if undeclared_count:
        assert diagnostics["income", "undeclared"].fix.endswith('{ "<=50K." = "<=50K", ">50K." = ">50K" }')


def test_pums_dataset(shared, tmp_path):
    diagnostics = check_public_dataset(
        shared / "data/pums/PUMS.csv", tmp_path, income="min = 0, max = 500000"
    )
    assert diagnostics["table", "rows"].count == 1000
    assert ("income", "clean") in diagnostics


def test_model_may_be_followed_by_its_evaluation(tmp_path):
    model = '[releases.m]\nmodel = "logistic"\ntarget = "kind"\nfeatures = ["age"]\nepsilon = 1\n'
    evaluation = '[releases.e]\nanalysis = "evaluation"\nmodel = "m"\nepsilon = 1\n'
    assert (
        run_check(studies.write_study(tmp_path, extra=model + evaluation))["e", "release"].detail == "valid"
    )
    assert run_check(studies.write_study(tmp_path, extra=evaluation + model))["e", "release"].level == "error"


@pytest.mark.parametrize("declaration", ["", 'patient_id = { type = "number" }'])
def test_repeated_ids_are_reported_for_row_units(tmp_path, declaration):
    rows = {"patient_id": [1, 1, 1, 2, None, None], "subject_id": list("abcdef"), "age": [30] * 6}
    columns = f"age = {{ min = 0, max = 100 }}\n{declaration}"
    counts = get_counts(run_check(studies.write_study(tmp_path, rows=rows, columns=columns)))
    assert {key: count for key, count in counts.items() if key[1] == "repeated ids"} == {
        ("patient_id", "repeated ids"): 2
    }
