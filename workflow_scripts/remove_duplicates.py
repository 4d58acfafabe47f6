from textkiln.cluster.jobs import running_job
from textkiln.corpus.build import gather

with running_job() as (_, orders):
    gather(**orders)
