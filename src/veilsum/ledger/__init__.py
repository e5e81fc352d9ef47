"""The durable record of privacy budget spending."""

from veilsum.ledger.ledger import Charge, Ledger, LedgerEntry, LedgerPolicy, ReleaseOutcome

__all__ = ["Charge", "Ledger", "LedgerEntry", "LedgerPolicy", "ReleaseOutcome"]
