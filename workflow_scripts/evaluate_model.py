from textkiln.cluster.jobs import running_job
from textkiln.cluster.supervise import evaluate

with running_job() as (job, orders):
    evaluate(job, orders)
