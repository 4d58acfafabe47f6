from textkiln.cluster.jobs import running_job
from textkiln.tokenization.build import train_tokenizer

with running_job() as (_, orders):
    train_tokenizer(**orders)
