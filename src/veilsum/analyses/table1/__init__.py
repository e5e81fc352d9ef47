"""Table 1: the baseline characteristics of a study's participants."""

from veilsum.analyses.table1.estimator import StoredTable1, Table1Request, plan_table1
from veilsum.analyses.table1.result import Table1

__all__ = ["StoredTable1", "Table1", "Table1Request", "plan_table1"]
