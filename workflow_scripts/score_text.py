from textkiln.cluster.jobs import running_job
from textkiln.evaluation.text_scores import score_predictions

with running_job() as (_, orders):
    score_predictions(**orders)
