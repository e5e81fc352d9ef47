"""SQL queries.

A statement has three parts. Below its aggregates over people, it is a relation that keeps each person's rows apart.
Each of those aggregates is a *measurement*, which costs privacy. Everything above them is post-processing.

`translator` finds the parts, with `catalog`, `joins`, `scopes`, `calls` and `aggregation`, which share the types in
`views`. `planner` divides the budget, `measurement_plan` and `key_selection` choose and estimate each measurement's
steps, and `postprocessing` computes the result.
"""
