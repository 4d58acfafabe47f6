from textkiln.cluster.jobs import running_job
from textkiln.cluster.supervise import run_ranks

with running_job() as (job, orders):
    run_ranks(job, orders, "textkiln.evaluation.job")
