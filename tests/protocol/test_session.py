"""Multi-site releases in a dry run: charging, dropouts and site failures."""

from decimal import Decimal

import numpy as np
import pytest

from tests import studies
from tests.protocol.dry_runs import COUNT_SQL, drop_party_after, get_site_epsilons, load_intercepted_study
from tests.studies import HUGE_EPSILON, ROWS
from veilsum import BudgetExceeded, DataError, InputError, PartyError, Study, secagg
from veilsum.analyses import registry
from veilsum.data import loader
from veilsum.errors import ProtocolError
from veilsum.ledger import Ledger
from veilsum.protocol import messages
from veilsum.protocol.executor import PlanExecution


def extract_masked_vector(reply):
    """Return the masked vector in a site's reply, or None if it has none."""
    response = messages.decode_response(reply)
    if not isinstance(response, messages.Reply):
        return None
    return secagg.extract_masked_vector(response.body, np.uint64)


def test_site_is_charged_before_it_sends_masked_vector(tmp_path):
    path = studies.write_study(tmp_path, sites=3)
    masked_vectors = []
    spent_epsilons = []

    def intercept(site_name, handler):
        def record(message):
            reply = handler(message)
            if (vector := extract_masked_vector(reply)) is not None:
                masked_vectors.append(vector)
                spent_epsilons.append(get_site_epsilons(path)[int(site_name[1])])
            return reply

        return record

    result = load_intercepted_study(path, intercept).query(f"{COUNT_SQL} GROUP BY grade, band", HUGE_EPSILON)
    assert result.rows[0]["n"] == 1
    assert spent_epsilons == [HUGE_EPSILON] * 3
    assert all(np.abs(vector.view(np.int64)).min() > 2**16 for vector in masked_vectors)


def test_site_ledgers_persist_across_restarts(tmp_path, monkeypatch):
    path = studies.write_study(tmp_path, sites=3, budget="epsilon = 1")
    Study.load(path).query(COUNT_SQL, 0.3, name="n")
    Study.load(path).query(COUNT_SQL, 0.3)
    assert get_site_epsilons(path) == [Decimal("0.6")] * 3
    # With no spending record, only the sites remember.
    path.with_name("t.ledger").unlink()
    monkeypatch.setenv("VEILSUM_STATE_DIR", str(tmp_path / "other state"))
    with pytest.raises(BudgetExceeded, match=r"0\.4 is left"):
        Study.load(path).query(COUNT_SQL, 0.5)
    assert Study.load(path).query(COUNT_SQL, 0.3, name="n").replayed
    assert get_site_epsilons(path) == [Decimal("0.6")] * 3
    assert Study.load(path).spent.epsilon == Decimal("0.6")


@pytest.mark.parametrize("reply_count", range(6))
def test_total_matches_reported_dropouts(tmp_path, reply_count):
    path = studies.write_study(tmp_path, sites=6, trust="dropouts = 1")
    result = load_intercepted_study(path, drop_party_after("s2", reply_count)).query(COUNT_SQL, HUGE_EPSILON)
    assert result.rows[0]["n"] == (5 if any("'s2' dropped out" in note for note in result.notes) else 6)
    assert result.rows[0]["n"] == 5 or get_site_epsilons(path)[2] == HUGE_EPSILON
    assert result.rows[0]["n"] == 5 or reply_count > 0


def test_too_few_sites_at_start_abort_without_charge(tmp_path):
    path = studies.write_study(tmp_path, sites=3)
    with pytest.raises(PartyError, match=r"'s1' did not answer.*Nothing was charged"):
        load_intercepted_study(path, drop_party_after("s1", 0)).query(COUNT_SQL, 1)
    assert (Study.load(path).spent.epsilon, get_site_epsilons(path)) == (0, [0, 0, 0])


def test_retry_resumes_without_second_charge(tmp_path):
    path = studies.write_study(tmp_path, sites=3)

    def drop_masked_vector(site_name, handler):
        def handle_message(message):
            reply = handler(message)
            return reply if extract_masked_vector(reply) is None else None

        return handle_message if site_name == "s1" else handler

    with pytest.raises(PartyError, match="charge stands"):
        load_intercepted_study(path, drop_masked_vector).query(COUNT_SQL, 1, name="n")
    assert not Study.load(path).query(COUNT_SQL, 1, name="n").replayed
    assert get_site_epsilons(path) == [1, 1, 1]
    assert [charge["answer"] is None for charge in Study.load(path).charges] == [False]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("age,gain,kind,grade\nsecret,1,a,1\n", "free"),
        ("age,gain,kind,grade,free\nsecret,1,a,1,1\n", "age"),
        ("secret,1,a,1,1\n", "no column"),
        ("age,gain,kind,grade,free\n1,1,secret\n", "line 2"),
    ],
)
def test_load_error_names_site_and_quotes_no_cell(tmp_path, content, message):
    path = studies.write_study(tmp_path, sites=6, trust="dropouts = 1")
    path.with_name("s1.csv").write_text(content)
    with pytest.raises(DataError, match=f"Site 's1' is not ready.*{message}") as error_info:
        Study.load(path).query(COUNT_SQL, 1)
    assert "secret" not in str(error_info.value)
    assert get_site_epsilons(path) == [0] * 6


def test_sites_can_be_filters_on_one_file_or_frames(tmp_path):
    path = studies.write_study(tmp_path, sites=2)
    studies.write_csv(path.with_name("all.csv"), ROWS | {"Cohort": [1, 1, 2, 2, 2, 3]})
    assert Study.load(path, {"s0": ROWS}).query(COUNT_SQL, HUGE_EPSILON).rows[0]["n"] == 9
    with pytest.raises(InputError, match="by site"):
        Study.load(path, ROWS)
    for site_index in (0, 1):
        studies.replace_in_file(
            path, f'"s{site_index}.csv"', f'"all.csv"\nwhere = "cohort = {site_index + 1}"'
        )
    assert Study.load(path).query(COUNT_SQL, HUGE_EPSILON).rows[0]["n"] == 5
    assert (
        Study.load(path, ROWS | {"cohort": [1, 2, 3, 4, 5, 6]}).query(COUNT_SQL, HUGE_EPSILON).rows[0]["n"]
        == 2
    )


def test_execution_runs_each_step_once_in_order(tmp_path):
    config = registry.load_study_config(studies.write_study(tmp_path))
    release = registry.build_release(None, {"sql": COUNT_SQL, "epsilon": 1})
    plan, _ = registry.plan_release(config, release.request)
    execution = PlanExecution(
        config, release, plan, loader.load_dataset(config.source), Ledger.from_config(config)
    )
    with pytest.raises(ProtocolError):
        execution.compute_noisy_share(1, np.empty(0))
    assert Ledger.from_config(config).list_entries() == []
    execution.compute_noisy_share(0, np.empty(0))
    for step_index in (0, 1):
        with pytest.raises(ProtocolError):
            execution.compute_noisy_share(step_index, np.empty(0))
    assert Ledger.from_config(config).get_spent().epsilon == 1


def test_malformed_reply_counts_as_dropout(tmp_path):
    path = studies.write_study(tmp_path, sites=4, trust="dropouts = 1")
    study = load_intercepted_study(
        path, lambda site_name, handler: (lambda _: b"junk") if site_name == "s3" else handler
    )
    result = study.query(COUNT_SQL, HUGE_EPSILON)
    assert result.rows[0]["n"] == 5
    assert "'s3' dropped out" in result.notes[0]
