from textkiln.cluster.jobs import running_job
from textkiln.shards.inspection import inspect_files

with running_job() as (_, orders):
    inspect_files(**orders)
