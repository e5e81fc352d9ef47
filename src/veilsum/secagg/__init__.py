"""Secure aggregation as state machines with no I/O: the coordinator learns the sum, but no site's vector."""

from veilsum.secagg.client import SecAggClient
from veilsum.secagg.messages import Roster, check_thresholds, extract_masked_vector
from veilsum.secagg.server import AggregationAbortedError, SecAggServer, SecureSum
from veilsum.secagg.simulation import simulate

__all__ = [
    "AggregationAbortedError",
    "Roster",
    "SecAggClient",
    "SecAggServer",
    "SecureSum",
    "check_thresholds",
    "extract_masked_vector",
    "simulate",
]
