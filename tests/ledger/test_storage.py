"""The durability settings of a ledger's database."""

from veilsum.ledger import storage

SYNCHRONOUS_EXTRA = 3


def test_write_transaction_is_synced_to_disk(tmp_path, monkeypatch, durability_pragmas):
    """Killing a process cannot show this, because the operating system still flushes its page cache."""
    monkeypatch.setattr(storage, "DURABILITY_PRAGMAS", durability_pragmas)
    with storage.open_for_writing(tmp_path / "t.ledger") as connection:
        settings = [
            connection.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("synchronous", "fullfsync", "journal_mode")
        ]
    assert settings == [SYNCHRONOUS_EXTRA, 1, "delete"]
