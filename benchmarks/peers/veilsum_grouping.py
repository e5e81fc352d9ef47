"""usage: veilsum_grouping.py STUDY DELTA. Runs veilsum in a fresh process, like the other libraries."""

import sys

from usage import report

from veilsum import Study

SQL = "SELECT g, COUNT(*) AS n, SUM(v) AS s, AVG(v) AS m FROM data GROUP BY g"

report(lambda: len(Study.load(sys.argv[1]).query(SQL, epsilon=1, delta=float(sys.argv[2])).rows))
