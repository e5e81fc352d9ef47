"""The estimators of a model's evaluation, which `regression.evaluation` plans and presents.

`steps` runs the steps and defines what is stored. `score_bins` estimates sums over rows from a histogram of their
scores. `classes`, `hazards` and `numbers` compute the metrics of categorical, time-to-event and numeric targets.
"""
