from textkiln.cluster.jobs import running_job
from textkiln.cluster.supervise import train

with running_job() as (job, orders):
    if orders["run"]["settings"].get("engine") == "fairseq":
        from textkiln.interop.engine.launch import start_fairseq

        train(job, orders, start_fairseq)
    else:
        train(job, orders)
