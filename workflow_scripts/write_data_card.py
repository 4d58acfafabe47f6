from textkiln.cluster.jobs import running_job
from textkiln.reporting.data_card import write_data_card

with running_job() as (_, orders):
    write_data_card(**orders)
