"""Survival analysis from one noisy table of events and censorings.

`kaplan_meier` plans the table and estimates the curves and their areas, `risk_table` derives the risk sets, `log_rank`
compares the groups, and `result` presents them.
"""
