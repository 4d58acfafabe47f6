from textkiln.cluster.jobs import running_job
from textkiln.tokenization.build import fetch_tokenizer

with running_job() as (_, orders):
    fetch_tokenizer(**orders)
