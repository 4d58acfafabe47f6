from textkiln.cluster.jobs import running_job
from textkiln.shards.in_place import index_in_place

with running_job() as (_, orders):
    index_in_place(**orders)
