"""The web console of a site's owner. It runs beside the site, and shares its ledger and request database."""
