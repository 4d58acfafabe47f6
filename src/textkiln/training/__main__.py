"""One rank: `python -m textkiln.training results/runs/RUN/run.json`, alone or under torchrun, needs no Snakemake."""

import sys

from textkiln.cluster.rank import main

main("textkiln.training.loop", sys.argv[1])
