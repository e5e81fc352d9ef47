"""usage: opendp_grouping.py PARQUET row|person. By person: 4 groups of 2 rows each, and private keys."""

import sys
import warnings

import opendp.prelude as dp
import polars as pl
from usage import report

warnings.simplefilter("ignore")
dp.enable_features("contrib")
path = sys.argv[1]
by_person = sys.argv[2] == "person"


def run_query():
    context = dp.Context.compositor(
        data=pl.scan_parquet(path),
        split_evenly_over=1,
        privacy_unit=dp.unit_of(contributions=1, identifier="uid" if by_person else None),
        privacy_loss=dp.loss_of(epsilon=1.0, delta=1e-7 if by_person else None),
        margins=[dp.polars.Margin(by=["g"], max_length=10**7, max_groups=1000)],
    )
    query = context.query()
    value = pl.col("v")
    bounds = (0.0, 100.0)
    if by_person:
        # In 0.16.0 the default keep="sample" raises, and a limit of k keeps k - 1 groups.
        query = query.truncate_per_group(2, by=["g"]).truncate_num_groups(5, by=["g"], keep="first")
    query = query.group_by("g").agg(
        dp.len(signed=True), value.dp.sum(bounds).alias("s"), value.dp.mean(bounds).alias("m")
    )
    if not by_person:
        query = query.with_keys(pl.LazyFrame({"g": range(1000)}))
    return len(query.release().collect())


report(run_query)
