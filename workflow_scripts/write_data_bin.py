from textkiln.cluster.jobs import running_job
from textkiln.interop.data_bin import write_data_bin

with running_job() as (_, orders):
    write_data_bin(**orders)
