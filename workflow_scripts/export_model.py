from textkiln.cluster.jobs import running_job
from textkiln.export.build import export_model

with running_job() as (_, orders):
    export_model(**orders)
