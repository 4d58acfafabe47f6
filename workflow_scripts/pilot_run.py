from textkiln.cluster.jobs import running_job
from textkiln.cluster.pilot import pilot

with running_job() as (job, orders):
    pilot(job, orders)
