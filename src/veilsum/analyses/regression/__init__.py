"""Generalized linear models and Cox regression, and the evaluation of a released model.

`training` plans a fit. It runs `standardization` (row count, centers and scales), `whitening` (the preconditioner) and
`imputation`, and then one optimizer for all of the `families`: `newton` if the rows are enough to measure a Hessian,
and otherwise `gradient_ascent`. `contingency` fits a small categorical model from one table instead. `covariance` and
`coefficients` give the confidence intervals. All of this post-processes noisy aggregates: the sensitivities are
enforced in `veilsum.aggregates.regression`.
"""
