"""A restored coordinator recovers from the sites, and a restored site notices what it signed."""

import shutil
from decimal import Decimal
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tests.protocol.crashes import CrashingDeployment
from tests.protocol.dry_runs import COUNT_SQL
from veilsum import BudgetExceeded, LedgerError, PartyError
from veilsum.accounting import PrivacyCost
from veilsum.analyses import registry
from veilsum.errors import ProtocolError
from veilsum.ledger import Ledger
from veilsum.ledger.maintenance import reset_ledger
from veilsum.protocol import recovery
from veilsum.study import maintenance


def build_query(name=None, epsilon=1):
    return registry.build_release(name, {"sql": COUNT_SQL, "epsilon": epsilon})


@pytest.mark.parametrize("fault", ["restored", "deleted"])
def test_coordinator_recovers_charges_and_answers(tmp_path, fault):
    deployment = CrashingDeployment(tmp_path, budget="epsilon = 4")
    path = deployment.path.with_name("t.ledger")
    deployment.make_release(build_query("a"))
    backup = path.read_bytes()
    answer = deployment.make_release(build_query("b")).entry.answer
    deployment.make_release(build_query())
    path.write_bytes(backup) if fault == "restored" else path.unlink()

    outcome = deployment.make_release(build_query("b"))
    assert (outcome.replayed, outcome.entry.answer) == (True, answer)
    deployment.make_release(build_query("c"))
    coordinator_entries, site_entries, *_ = deployment.list_all_entries()
    assert [entry.answer for entry in coordinator_entries] == [entry.answer for entry in site_entries]
    with pytest.raises(BudgetExceeded):
        deployment.make_release(build_query())


def test_colluding_site_cannot_forge_recovered_entries(tmp_path):
    deployment = CrashingDeployment(tmp_path)
    entry = deployment.make_release(build_query("a")).entry
    forged = [replace(entry, answer=b"{}"), *[replace(entry, release_id="1" * 32)] * 2]
    (agreed,) = recovery.select_agreed_entries([forged, [entry], [entry]], quorum=2)
    assert (agreed.release_id, agreed.answer) == (entry.release_id, entry.answer)
    (agreed,) = recovery.select_agreed_entries([forged, [entry]], quorum=2)
    assert agreed.answer is None


def test_imported_charge_cannot_lower_spending(tmp_path):
    deployment = CrashingDeployment(tmp_path)
    entry = deployment.make_release(build_query()).entry
    refund = replace(entry.charge, budget_charge=PrivacyCost(Decimal(-1)), authorization_id=None)
    with pytest.raises(ProtocolError, match="invalid cost"):
        deployment.ledgers[0].import_entries([replace(entry, charge=refund, release_id="1" * 32)], "a test")


@pytest.mark.parametrize("resolution", ["recover", "reset"])
def test_site_restored_with_its_record_notices_what_it_signed(
    tmp_path, monkeypatch, state_directory, resolution
):
    deployment = CrashingDeployment(tmp_path)
    ledger = deployment.ledgers[0]
    deployment.make_release(build_query())
    backup = ledger.path.read_bytes()
    deployment.make_release(build_query(epsilon=2))
    ledger.path.write_bytes(backup)
    shutil.rmtree(state_directory)

    with pytest.raises(
        PartyError, match=r"'s0' refused.*ε = 1 spent, and the site signed ε = 3.*ledger recover"
    ):
        deployment.make_release(build_query())
    with pytest.raises(LedgerError, match="behind what its site signed"):
        ledger.check_writable()  # even if the coordinator stops returning the statement
    if resolution == "reset":
        reset_ledger(ledger.record, "")
    else:
        client = SimpleNamespace(list_entries=Ledger.from_config(deployment.config).list_entries)
        monkeypatch.setattr(maintenance, "AnalystClient", lambda *_: client)
        assert maintenance.recover_ledgers(maintenance.list_targets(deployment.path, "s0"), "key") == [1]
    deployment.make_release(build_query())
    assert deployment.get_spent_epsilons() == [1 if resolution == "reset" else 4, 4, 4]


@pytest.mark.parametrize("is_forged", [False, True])
def test_site_recovers_only_an_allocation_that_it_derives(tmp_path, monkeypatch, state_directory, is_forged):
    releases = "".join(f'[releases.{name}]\nsql = "{COUNT_SQL}"\n' for name in "ab")
    deployment = CrashingDeployment(tmp_path, budget="epsilon = 1", extra=releases)
    entry = deployment.make_release(deployment.config.releases["a"]).entry
    allocation = entry.charge.allocation
    if is_forged:
        shares = allocation.shares | {"b": replace(allocation.shares["b"], cost=PrivacyCost(Decimal(1000)))}
        entry = replace(entry, charge=replace(entry.charge, allocation=replace(allocation, shares=shares)))
    ledger = deployment.ledgers[0]
    ledger.path.unlink()
    shutil.rmtree(state_directory)
    monkeypatch.setattr(
        maintenance, "AnalystClient", lambda *_: SimpleNamespace(list_entries=lambda: [entry])
    )
    maintenance.recover_ledgers(maintenance.list_targets(deployment.path, "s0"), "key")
    assert ledger.get_spent() == allocation.cost
    assert ledger.list_allocations() == ([] if is_forged else [allocation])
