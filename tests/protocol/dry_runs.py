"""Helpers for dry runs whose messages pass through an interceptor."""

import itertools

from veilsum import Study
from veilsum.analyses import registry
from veilsum.ledger import Ledger
from veilsum.study import backends

COUNT_SQL = "SELECT COUNT(*) AS n FROM data"


def load_intercepted_study(path, interceptor):
    """Load a study in which `interceptor(party_name, handler)` replaces each party's message handler."""
    config = registry.load_study_config(path)
    return Study(config, backends.create_backend(config, interceptor=interceptor))


def get_site_epsilons(path):
    """Return the ε spent in each site's ledger."""
    config = registry.load_study_config(path)
    return [Ledger.from_config(config, site.name).get_spent().epsilon for site in config.sites]


def drop_party_after(dropped_name, reply_count):
    """Return an interceptor under which the party `dropped_name` stops responding after `reply_count` replies."""

    def intercept(party_name, handler):
        if party_name != dropped_name:
            return handler
        message_indices = itertools.count()
        return lambda message: handler(message) if next(message_indices) < reply_count else None

    return intercept
