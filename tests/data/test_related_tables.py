"""Studies with several tables: their keys, their sites, their public tables and their named queries."""

import pytest

import veilsum
from tests.analyses.query import clinic
from veilsum.analyses import registry
from veilsum.config.identity import compute_config_digests
from veilsum.errors import DataError, QueryError, StudyError

COUNT_LABS = "SELECT COUNT(*) AS n FROM labs"
COHORT = {
    "sql": "SELECT age, sex, COUNT(day) AS visit_count, MAX(cost) AS top FROM patients "
    "LEFT JOIN visits ON id = patient_id GROUP BY id, age, sex",
    "columns": {"is_costly": {"sql": "COALESCE(top, 0) > 150"}},
}


def replace_table(config, name, **keys):
    config["tables"][name] = {
        key: value for key, value in (config["tables"].get(name, {}) | keys).items() if value
    }
    return config


@pytest.mark.parametrize(
    ("table", "row", "message"),
    [
        ("patients", {"id": 3}, "Table 'patients', column 'id': the key '3' is in several rows"),
        ("visits", {"visit_id": 900, "patient_id": 77}, "1 row.* match no 'id' in 'patients', such as '77'"),
        ("labs", {"visit_id": None}, "Table 'labs', column 'visit_id': 1 row.* have no key"),
    ],
)
def test_invalid_key_stops_the_load(tmp_path, table, row, message):
    tables = clinic.generate_tables(patient_count=5)
    tables[table].append(tables[table][0] | row)
    with pytest.raises(DataError, match=message) as raised:
        clinic.create_study(tmp_path, tables)
    assert "…" in raised.value.redacted_message


def test_row_that_belongs_to_two_people_stops_the_load(tmp_path):
    keys = {"visit_id": "visits.visit_id", "patient_id": "patients.id"}
    config = replace_table(clinic.build_config(tmp_path), "labs", foreign_key=keys)
    tables = clinic.generate_tables(patient_count=5)
    patients = {row["visit_id"]: row["patient_id"] for row in tables["visits"]}
    tables["labs"] = [row | {"patient_id": patients[row["visit_id"]]} for row in tables["labs"]]
    assert clinic.create_study(tmp_path, tables, config).query(COUNT_LABS, 1e9).rows[0]["n"] == pytest.approx(
        len(tables["labs"])
    )
    tables["labs"][0]["patient_id"] = tables["labs"][0]["patient_id"] % 5 + 1
    with pytest.raises(DataError, match="lead to another person"):
        clinic.create_study(tmp_path, tables, config)


@pytest.mark.parametrize(
    ("table", "keys", "message"),
    [
        ("labs", {"foreign_key": None}, "Nothing ties its rows to a person"),
        ("labs", {"foreign_key": {"visit_id": "visit.visit_id"}}, "Did you mean 'visits'"),
        ("labs", {"foreign_key": {"crp": "visits.code"}}, "same type"),
        ("patients", {"foreign_key": {"id": "visits.visit_id"}}, "It has the privacy unit"),
        ("clinics", {"sha256": "0" * 64}, "not the one in sha256"),
        ("visits", {"sha256": "0" * 64}, "would reveal its rows"),
    ],
)
def test_invalid_table_is_rejected(tmp_path, table, keys, message):
    with pytest.raises(StudyError, match=message):
        registry.build_study_config(replace_table(clinic.build_config(tmp_path), table, **keys), None)


def test_parties_must_have_the_same_public_table(tmp_path):
    config = clinic.build_config(tmp_path)
    before = compute_config_digests(registry.build_study_config(config, None))
    (tmp_path / "clinics.csv").write_text(clinic.CLINICS.replace("120", "121"))
    after = compute_config_digests(registry.build_study_config(config, None))
    assert [name for name in before if before[name] != after[name]] == ["[tables.clinics]"]


def test_named_release_is_replayed_until_a_table_that_it_reads_changes(tmp_path):
    frames = clinic.convert_to_frames(clinic.generate_tables())
    config = clinic.build_config(tmp_path)

    def count_labs():
        return veilsum.Study.from_dict(config, data=frames, directory=tmp_path).query(
            COUNT_LABS, 1, name="labs"
        )

    assert not count_labs().replayed
    (tmp_path / "clinics.csv").write_text(clinic.CLINICS.replace("120", "121"))
    assert count_labs().replayed
    replace_table(config, "labs", max_rows=3)
    with pytest.raises(veilsum.Error, match=r"tables\.labs"):
        count_labs()


def test_sites_join_their_own_tables_and_select_keys_together(tmp_path):
    tables = clinic.generate_tables()
    sites = {
        "young": {"where": "id <= 25"},
        "middle": {"where": "id > 25 AND id <= 40"},
        "old": {"where": "id > 40"},
    }
    config = clinic.build_config(tmp_path, sites=sites, trust={"sites_per_person": 1})
    joined = "patients JOIN visits ON id = patient_id NATURAL JOIN clinics"
    sql = f"SELECT postcode, region, COUNT(*) FROM {joined} GROUP BY 1, 2"
    result = clinic.create_study(tmp_path, tables, config).query(sql, 1e9, 1e-9)
    clinic.assert_matches_oracle(result, clinic.create_oracle(tmp_path, tables), sql)
    assert "A value needs about 2 people" in result.notes[0]


def test_named_query_is_the_table_of_any_analysis(tmp_path):
    tables = clinic.generate_tables(patient_count=300)
    study = clinic.create_study(
        tmp_path, tables, replace_table(clinic.build_config(tmp_path), "cohort", **COHORT)
    )
    oracle = clinic.create_oracle(tmp_path, tables)
    ((mean, slope),) = oracle.execute(
        f"SELECT AVG(visit_count), REGR_SLOPE(top, visit_count) FROM ({COHORT['sql']})"
    ).fetchall()
    result = study.mean("visit_count", table="cohort", epsilon=1e9)
    assert float(result) == pytest.approx(mean, rel=1e-4)
    assert "the rows of each id count as at most 1" in result.bounds
    model = study.train(
        "linear", target="top", features=["visit_count"], table="cohort", epsilon=1e9, delta=1e-9
    )
    assert model.coef_[0] == pytest.approx(slope, rel=0.05)
    assert study.chi_square("sex", "is_costly", table="cohort", epsilon=1e9).p_value > 0.01
    with pytest.raises(QueryError, match="only SQL can read it"):
        study.t_test("beds", "region", table="clinics", epsilon=1)


def test_row_unit_joins_a_public_table_only_on_a_unique_column(tmp_path):
    public_table = clinic.build_config(tmp_path)["tables"]["clinics"]
    config = {
        "name": "rows",
        "unit": "row",
        "budget": {"epsilon": 1e10},
        "columns": {"clinic_id": {"type": "number"}, "region": {"type": "text"}},
        "tables": {"clinics": public_table},
    }
    study = veilsum.Study.from_dict(
        config, data={"clinic_id": [1, 1, 3], "region": ["North"] * 3}, directory=None
    )
    assert float(
        study.query("SELECT SUM(beds) FROM data JOIN clinics USING (clinic_id)", 1e9)
    ) == pytest.approx(320)
    for join in (
        "JOIN clinics USING (region)",
        ", clinics c LEFT JOIN clinics d ON c.clinic_id = data.clinic_id",
    ):
        with pytest.raises(QueryError, match="could repeat a row"):
            study.query(f"SELECT COUNT(*) FROM data {join}", 1)


def test_site_with_no_declared_value_in_a_related_table_is_not_ready(tmp_path):
    tables = clinic.generate_tables()
    tables["visits"] = [
        row | {"code": "asthma"} if row["patient_id"] > 30 else row for row in tables["visits"]
    ]
    sites = {"a": {"where": "id <= 30"}, "b": {"where": "id > 30"}}
    config = clinic.build_config(tmp_path, sites=sites, trust={"sites_per_person": 1, "colluders": 0})
    with pytest.raises(DataError, match="Table 'visits': No value of 'code'"):
        clinic.create_study(tmp_path, tables, config).query(COUNT_LABS, 1)
    sites["b"]["allow_undeclared"] = ["Code"]
    result = clinic.create_study(tmp_path, tables, config).query(COUNT_LABS, 1e9)
    assert float(result) == pytest.approx(len(tables["labs"]))
