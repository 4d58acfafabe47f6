from textkiln.cluster.jobs import running_job
from textkiln.models.fetch import fetch_model

with running_job() as (_, orders):
    fetch_model(**orders)
