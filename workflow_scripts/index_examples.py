from textkiln.cluster.jobs import running_job
from textkiln.shards.build import index_examples

with running_job() as (_, orders):
    index_examples(**orders)
