from pathlib import Path

from textkiln.cluster.jobs import running_job
from textkiln.files import set_link

with running_job() as (_, orders):
    for link, target in orders["links"].items():
        set_link(Path(link), Path(target))
