"""Analyses: for each one, its request, planner, estimator, stored answer and result.

An analysis reads no data, and is independent of sites, masks and trust models. `registry` lists them all.
"""
