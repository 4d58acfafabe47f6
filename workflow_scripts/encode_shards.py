from textkiln.cluster.jobs import running_job
from textkiln.shards.build import encode_shards

with running_job() as (_, orders):
    encode_shards(**orders)
