"""Setting up a deployment with `veilsum host` and `veilsum join`."""

import re
import tomllib

import pytest

from tests import deployments, studies
from tests.deployments import COUNT_SQL, ProcessGroup
from veilsum import Study
from veilsum.analyses import registry
from veilsum.errors import InputError, ProtocolError
from veilsum.transport import enrollment

FINGERPRINT_PATTERN = r"Fingerprint: (\S+)"


def test_one_command_for_each_party_gives_a_working_deployment(tmp_path):
    release = f'# agreed in May\n[releases.n]\nsql = "{COUNT_SQL}"\nepsilon = 1e6\n'
    path = studies.write_study(tmp_path, sites=2, extra=release)
    host_command = (
        "host",
        path,
        "--url",
        f"https://127.0.0.1:{deployments.find_free_port()}",
        "--analyst",
        "ana",
    )
    join_commands = {
        name: ["join", f"veilsum-coordinator/invitations/{name}.invitation", *options]
        for name, options in (
            ("s0", ["--data", "s0.csv"]),
            ("s1", ["--data", "s1.csv", "--approval", "automatic"]),
            ("ana", []),
        )
    }
    with ProcessGroup(path) as group:
        group.spawn_process("host", *host_command)
        group.wait_for_log("host", "Waiting for s0, s1, ana")
        group.spawn_process("s0", *join_commands["s0"])
        group.wait_for_log("s0", "Waiting for s1, ana")
        group.spawn_process("host", *host_command)
        group.spawn_process("thief", *join_commands["s0"], "--out", "thief")
        assert group.wait_for_exit("thief") == 4
        assert "already used with another key" in group.read_log("thief")
        for name in ("s1", "ana"):
            group.spawn_process(name, *join_commands[name])

        # With no terminal to ask on, each party stops until it is given the fingerprint.
        assert [group.wait_for_exit(name) for name in join_commands] == [2] * 3
        (fingerprint,) = {
            re.search(FINGERPRINT_PATTERN, group.read_log(name))[1] for name in ("host", *join_commands)
        }
        group.spawn_process("s0", *join_commands["s0"], "--confirm", fingerprint[::-1])
        assert group.wait_for_exit("s0") == 2
        assert not (path.parent / "veilsum-s0/study.toml").exists()
        for name, command in join_commands.items():
            group.spawn_process(name, *command, "--confirm", fingerprint.lower())
        group.wait_for_log("s0", "manual approval")
        group.spawn_process("s0", *join_commands["s0"], "--approval", "automatic")
        for name in ("s0", "s1"):
            group.wait_for_log(name, "Connected")
        assert group.wait_for_exit("ana") == 0

        study_path = path.parent / "veilsum-ana/study.toml"
        assert Study.load(study_path, key=study_path.with_name("ana.key")).run()["n"].rows[0]["n"] == 6
        text = study_path.read_text()
        assert "# agreed in May" in text
        assert tomllib.loads(text)["sites"]["s0"].keys() == {"key"}


def test_study_file_with_a_substituted_key_is_rejected(tmp_path, monkeypatch):
    path = deployments.write_deployment(tmp_path)
    monkeypatch.setattr(enrollment, "_wait_for_study_text", lambda *_: path.read_text())
    deployment = registry.load_study_config(path).deployment
    invitation = enrollment.Invitation("t", "site", "s0", deployment.url, deployment.certificate, "")
    assert enrollment.fetch_study_file(invitation, path.with_name("s0.key"), tmp_path / "a.toml").name == "t"
    for key_name in ("s1.key", "new.key"):
        with pytest.raises(ProtocolError, match="your key under 's0'"):
            enrollment.fetch_study_file(invitation, path.with_name(key_name), tmp_path / "b.toml")


@pytest.mark.parametrize(
    ("options", "url", "analyst", "expected"),
    [
        ({}, "https://127.0.0.1:1", "ana", r"no \[sites\]"),
        ({"sites": 2}, "http://127.0.0.1:1", "ana", "url must be like"),
        ({"sites": 2}, "https://127.0.0.1:1", "S0", "Two parties"),
        ({"sites": 2}, "https://127.0.0.1:1", "../ana", "letters, digits"),
        ({"sites": 2, "trust": "dropouts = 1"}, "https://127.0.0.1:1", "ana", "trust"),
    ],
)
def test_invalid_setup_issues_no_invitation(tmp_path, options, url, analyst, expected):
    with pytest.raises(InputError, match=expected):
        enrollment.EnrollmentHost(studies.write_study(tmp_path, **options), tmp_path / "out", url, [analyst])
    assert not (tmp_path / "out").exists()


def test_host_copies_the_public_tables_of_the_study(tmp_path):
    path = studies.write_study(
        tmp_path, sites=2, extra='[tables.codes]\npublic = true\ndata = "public/codes.csv"\n'
    )
    path.write_text(re.sub(r'(?m)^data = "s\d\.csv"$', "", path.read_text()))
    (path.parent / "public").mkdir()
    (path.parent / "public/codes.csv").write_text("code\n1\n")
    enrollment.EnrollmentHost(path, tmp_path / "out", "https://127.0.0.1:1", ["ana"])
    assert (tmp_path / "out/public/codes.csv").read_text() == "code\n1\n"
