"""Load a study file, release synthetic data, and write it to a Parquet file, in a fresh process."""

import sys

from usage import report

from veilsum import Study

study_path, output_path = sys.argv[1:]
report(lambda: Study.load(study_path).synthesize(epsilon=1, delta=1e-9).save(output_path, 39_073))
