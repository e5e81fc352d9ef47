import base64
import html
import json
import re

import numpy as np
import pytest
from msgspec.structs import replace

import veilsum
from tests import deployments, studies, test_every_analysis
from tests.conftest import require_torch
from tests.deployments import COUNT_SQL
from veilsum import report
from veilsum.analyses import registry
from veilsum.ledger import Ledger
from veilsum.protocol.executor import AggregateEvaluator
from veilsum.report.builder import collect_report_data
from veilsum.results.render import render_text
from veilsum.threats.model import get_recorded_configuration


def extract_text(page):
    """Return the visible text of `page`, with whitespace collapsed."""
    body = page.partition("<body>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def open_ledger(path):
    return Ledger.from_config(registry.load_study_config(path))


def get_warning_kinds(path):
    return {weakness["kind"] for weakness in report.build(path).to_dict()["threat_model"]["weaknesses"]}


@pytest.mark.parametrize("name", test_every_analysis.RELEASES)
def test_every_analysis_is_reported_without_data(tmp_path, name):
    is_neural = name in ("torch", "fedavg")
    require_torch(is_neural)
    path = test_every_analysis.write_release_study(tmp_path, name, "local" if name == "fedavg" else "central")
    studies.replace_in_file(path, "epsilon = 1e6", "epsilon = 1000")
    result = veilsum.Study.load(path).run()["tested"]
    for data_path in path.parent.glob("*.csv"):
        data_path.unlink()
    privacy_report = report.build(path)
    page = privacy_report.html()
    page_text = extract_text(page)
    fields = privacy_report.to_dict()
    assert bool(result.build_detail_blocks()) or name != "table1"
    terminal_text = f"{result.table()}\n{render_text(result.build_detail_blocks())}"
    for line in terminal_text.replace("~", "≈").splitlines():
        assert "─" in line or " ".join(line.split()) in page_text
    assert all(text in page_text for text in (*result.bounds, result.mechanism, result.guarantee))
    assert ("as a plot" in page) == (name not in ("range", "table1", "torch", "fedavg", "synthesis"))
    assert fields["releases"][-1]["rows"] == result.to_dict()["rows"]
    assert "“tested”" in fields["unprotected"][0]
    if is_neural:
        weights = base64.b64encode(b"".join(array.tobytes() for array in result.weights.values())).decode()
        assert weights in json.dumps(veilsum.Study.load(path).charges)
        assert weights not in page + json.dumps(fields)


def test_report_before_first_release_creates_no_ledger(tmp_path):
    release = f'[releases.size]\nsql = "{COUNT_SQL}"\nepsilon = 1\nwhy = "To count"'
    path = studies.write_study(tmp_path, budget="rho = 1\ndelta = 1e-6", extra=release)
    page = report.build(path).html()
    for expected in ("size To count The query SELECT", "Nothing has been charged", "as an example"):
        assert expected in extract_text(page)
    assert sorted(entry.name for entry in path.parent.iterdir()) == ["data.csv", "study.toml"]
    assert str(tmp_path) not in page
    # The page's own markup must not be escaped into visible text.
    assert "&lt;" not in page
    assert "&amp;" not in page


def test_unfinished_and_unreadable_charges_count_against_budget(tmp_path, monkeypatch):
    path = studies.write_study(tmp_path, budget="epsilon = 1")
    monkeypatch.setattr(AggregateEvaluator, "compute_sums", lambda *_: 1 / 0)
    for name in ("first", "second"):
        with pytest.raises(ZeroDivisionError):
            veilsum.Study.load(path).query(COUNT_SQL, 0.25, name=name)
    ledger = open_ledger(path)
    ledger.record_answer(ledger.list_entries()[1], b'{"analysis": "other"}')
    privacy_report = report.build(path)
    assert [charge["status"] for charge in privacy_report.to_dict()["ledger"]] == ["unfinished", "unreadable"]
    assert privacy_report.to_dict()["budget"]["remaining"]["epsilon"] == 0.5
    assert "no result still counts" in privacy_report.html()


def test_result_with_no_rows_is_reported_as_released(tmp_path):
    path = studies.write_study(tmp_path)
    sql = "SELECT kind, COUNT(*) AS n FROM data GROUP BY kind HAVING n > 100"
    assert veilsum.Study.load(path).query(sql, studies.HUGE_EPSILON).rows == []
    privacy_report = report.build(path)
    assert [charge["status"] for charge in privacy_report.to_dict()["ledger"]] == ["released"]
    assert len(privacy_report.to_dict()["releases"]) == 1
    assert "No group was released." in privacy_report.html()


def test_large_table_is_truncated_in_html_and_complete_in_json(tmp_path):
    path = studies.write_study(tmp_path, columns=f"grade = {{ values = {list(range(4999))} }}")
    veilsum.Study.load(path).query("SELECT grade, COUNT(*) FROM data GROUP BY grade", 1)
    privacy_report = report.build(path)
    assert "4,800 more rows" in privacy_report.html()
    assert len(privacy_report.to_dict()["releases"][0]["rows"]) == 5000


def test_table_cells_preserve_unusual_labels(tmp_path):
    labels = ["北京  大学", "─  ─", "e\u0301", "~1", "x" * 300]
    path = studies.write_study(tmp_path, columns=f"kind = {{ values = {json.dumps(labels)} }}")
    veilsum.Study.load(path).query(
        "SELECT kind, COUNT(*) AS 人数 FROM data GROUP BY kind", studies.HUGE_EPSILON
    )
    table = report.build(path).html().partition("<h2>Results</h2>")[2].partition("</table>")[0]
    header, *rows = (
        re.findall(r"<t[dh]\b([^>]*)>([^<]*)<", row) for row in re.findall("<tr>.*?</tr>", table)
    )
    assert [(text, "number" in attributes) for attributes, text in header] == [
        ("kind", False),
        ("人数", True),
        ("95% noise interval", False),
    ]
    expected_rows = [*([label, "0", "0 to 0"] for label in labels), ["null", "6", "6 to 6"]]
    assert [[text for _, text in row] for row in rows] == expected_rows


def test_editing_study_does_not_improve_reported_guarantee_of_past_release(tmp_path):
    path = studies.write_study(tmp_path, budget="epsilon = 2", **studies.TRUST_MODELS["enclave"])
    veilsum.Study.load(path).query(COUNT_SQL, 2)
    studies.replace_in_file(path, '"simulated"', f'"sgx"\nmeasurements = ["{"a" * 64}"]')
    studies.replace_in_file(path, "epsilon = 2", "epsilon = 0.1")
    fields = report.build(path).to_dict()
    threat_model = fields["threat_model"]
    assert get_warning_kinds(path) >= {"simulated enclave", "changed settings", "over budget"}
    assert threat_model["best_guess"] == pytest.approx(1 / (1 + np.exp(-2)))
    assert threat_model["defences"][0]["threats"][2]["epsilon"] == 2
    assert "simulated enclave" in fields["unprotected"][0]


def test_past_release_keeps_recorded_colluder_count(tmp_path):
    path = studies.write_study(tmp_path, sites=4, trust="colluders = 0")
    veilsum.Study.load(path).count(epsilon=1)
    assert "changed settings" not in get_warning_kinds(path)
    studies.replace_in_file(path, "colluders = 0", "colluders = 2")
    (entry,) = open_ledger(path).list_entries()
    assert get_recorded_configuration(registry.load_study_config(path), entry.charge).colluders == 0
    assert "changed settings" in get_warning_kinds(path)


def test_charge_without_colluder_count_gets_warning(tmp_path):
    path = studies.write_study(tmp_path, sites=3)
    veilsum.Study.load(path).count(epsilon=1)
    (entry,) = open_ledger(path).list_entries()
    entry = replace(entry, charge=replace(entry.charge, colluders=None))
    data = collect_report_data(registry.load_study_config(path), [entry], "", None, None)
    kinds = {weakness.kind for weakness in data.threat_model.weaknesses}
    assert "unrecorded settings" in kinds
    assert "changed settings" not in kinds


def test_write_overwrites_only_reports(tmp_path):
    path = studies.write_study(tmp_path)
    for output_path in [tmp_path / "report.html", tmp_path / "report.json"] * 2:
        report.write(path, output_path)
    assert json.loads((tmp_path / "report.json").read_bytes())["study"] == "t"
    for output_path, expected_message in ((path, "not a report"), (tmp_path, "cannot be written")):
        with pytest.raises(veilsum.InputError, match=expected_message):
            report.write(path, output_path)
    assert registry.load_study_config(path).name == "t"


def test_analyst_and_site_report_same_deployment(tmp_path):
    path = deployments.write_deployment(tmp_path, sites=2, budget="epsilon = 1")
    with deployments.LocalDeployment(path) as deployment:
        deployment.start_all().load_study().query(COUNT_SQL, 1, name="size")
        analyst_report = report.build(deployment.path, key=deployment.key).to_dict()
    site_report = report.build(deployment.path, site="s0").to_dict()
    assert analyst_report["releases"][0]["rows"] == site_report["releases"][0]["rows"]
    assert analyst_report["ledger"][0]["analyst"] == "ana"
    assert analyst_report["threat_model"] == site_report["threat_model"]
    assert [threat["epsilon"] for threat in site_report["threat_model"]["defences"][0]["threats"]] == [1] * 4


def test_null_estimates_are_reported(tmp_path):
    path = studies.write_study(tmp_path)
    sql = "SELECT kind, AVG(age) AS mean, MEDIAN(age) AS median FROM data WHERE free = 1 GROUP BY kind"
    veilsum.Study.load(path).query(sql, studies.HUGE_EPSILON)
    privacy_report = report.build(path)
    assert [row["median"] for row in privacy_report.to_dict()["releases"][0]["rows"]] == [30, None, None]
    assert '<td class="number">null</td>' in privacy_report.html()
