"""usage: pydp_keys.py COUNTS TRIALS. Prints how many keys survive Laplace thresholding in each trial."""

import json
import sys

from pydp.algorithms.partition_selection import create_partition_strategy

counts = json.loads(sys.argv[1])
trial_count = int(sys.argv[2])
strategy = create_partition_strategy("laplace", 1.0, 1e-7, 1)
print(json.dumps([sum(map(strategy.should_keep, counts)) for _ in range(trial_count)]))
