"""Loads files, data frames and database tables as datasets on which aggregates compute exact integer sums.

`loader.load_dataset` is the entry point. A reader yields batches of raw cells, `conversion` builds the SQL that
converts each cell independently, and an engine in `engines` runs the queries.
"""
