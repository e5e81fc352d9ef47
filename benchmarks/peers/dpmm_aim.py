"""Fit dpmm's AIM to a CSV file of integer codes, and overwrite the file with as many synthetic rows."""

import sys

import pandas as pd
from dpmm.models.aim import AIMGM
from usage import report

path = sys.argv[1]
rows = pd.read_csv(path)


def synthesize_rows():
    # AIM's defaults, an 80 MB model and 1,000 iterations a round, take hours.
    domain = (rows.max() + 1).to_dict()
    model = AIMGM(epsilon=1, delta=1e-9, domain=domain, max_model_size=1, n_iters=100, n_jobs=1)
    model.fit(rows)
    model.generate(len(rows)).to_csv(path, index=False)


report(synthesize_rows)
