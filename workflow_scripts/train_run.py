from textkiln.cluster.jobs import running_job
from textkiln.cluster.supervise import train

with running_job() as (job, orders):
    train(job, orders)
