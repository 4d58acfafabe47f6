from textkiln.cluster.jobs import running_job
from textkiln.reporting.build import write_report

with running_job() as (_, orders):
    write_report(**orders)
