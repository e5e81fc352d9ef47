"""Synthetic rows from noisy marginals, in three rounds.

`columns` chooses the columns to model, and `planner` runs the rounds. `histograms` estimates each column's bins and
distribution, `pairs` chooses and evaluates the two-way marginals, and `model` fits and samples the joint distribution.
`stored` is the answer in the ledger, `rows` turns it into a table, and `result` and `plots` present it.
"""
