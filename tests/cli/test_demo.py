"""Tests of `veilsum demo`."""

import json
import re

import httpx

from tests import studies
from tests.deployments import ProcessGroup
from tests.studies import run_command


def test_demo_fits_one_screen_and_rerun_preserves_edits(tmp_path):
    lines = run_command("demo", cwd=tmp_path, check=True).stdout.splitlines()
    assert len(lines) <= 30
    assert max(map(len, lines)) <= 90
    assert all(
        phrase in "\n".join(lines) for phrase in ("artificial", "receives from north", "true", "Refused")
    )
    assert len([line for line in lines if re.match(r"[01]\.\d{3}  ", line)]) == 3
    study_path = tmp_path / "veilsum-demo/study.toml"
    assert json.loads(run_command("budget", study_path, "--format", "json").stdout)["spent"]["epsilon"] == 0.8
    assert "Tell malignant from benign" in study_path.with_name("report.html").read_text(encoding="utf-8")
    studies.replace_in_file(study_path, "[budget]", "# my note\n[budget]")
    assert run_command("run", study_path).returncode == 0
    assert "veilsum-demo-2" in run_command("demo", cwd=tmp_path, check=True).stdout
    assert "# my note" in study_path.read_text(encoding="utf-8")


def test_console_demo_leaves_a_request_waiting(tmp_path):
    with (
        ProcessGroup(tmp_path / "unused") as group,
        httpx.Client(trust_env=False, follow_redirects=True) as client,
    ):
        group.spawn_process("demo", "demo", "--network", "--console")
        try:
            group.wait_for_log("demo", "Ctrl-C")
            page = client.get(re.search(r"http://\S+", group.read_log("demo"))[0])
            assert "Tell malignant from benign" in page.text
            form = {"form_token": re.search(r'name="form_token" value="(\w+)"', page.text)[1]}
            client.post(page.url.join(re.search(r'action="([^"]*/approve)"', page.text)[1]), data=form)
            group.wait_for_log("demo", "has the result of 'classifier'")
        finally:
            group.processes["demo"].terminate()  # unlike a kill, this stops its parties too
            exit_status = group.wait_for_exit("demo")
    assert exit_status == 0
    logs = [path.read_text(encoding="utf-8") for path in (tmp_path / "veilsum-demo").glob("*.log")]
    assert [log.endswith("Stopped.\n") for log in logs] == [True] * 6
