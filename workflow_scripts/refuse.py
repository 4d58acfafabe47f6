from textkiln.cluster.jobs import running_job
from textkiln.errors import UserError

with running_job() as (_, orders):
    raise UserError(orders["message"])
