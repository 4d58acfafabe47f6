from textkiln.cluster.jobs import running_job
from textkiln.corpus.build import read_files

with running_job() as (_, orders):
    read_files(**orders)
