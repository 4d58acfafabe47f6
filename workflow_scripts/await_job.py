from textkiln.cluster.jobs import running_job
from textkiln.cluster.supervise import await_jobs

with running_job() as (_, orders):
    await_jobs(**orders)
