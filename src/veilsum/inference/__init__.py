"""Estimates, confidence intervals and p-values from noisy aggregates.

Everything in this package is post-processing of released values, so none of it affects privacy.
"""
