from textkiln.cluster.jobs import running_job
from textkiln.interop.convert import convert_for_run

with running_job() as (_, orders):
    convert_for_run(**orders)
