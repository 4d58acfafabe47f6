from textkiln.cluster.jobs import running_job
from textkiln.interop.engine.environment import find_fairseq

with running_job() as (_, orders):
    find_fairseq(**orders)
