"""The effect of a treatment on a binary outcome, overall, by stratum and in subgroups.

`planner` chooses the contingency tables, `estimation` computes the contrasts from their noisy cells, and `result`
presents them.
"""
