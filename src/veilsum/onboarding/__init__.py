"""Prepare a study from its data: `veilsum init` and `veilsum check`."""
