from textkiln.cluster.jobs import running_job
from textkiln.cluster.supervise import train
from textkiln.config.run import ResolvedRun
from textkiln.reporting.tracking import mirrored

with running_job() as (job, orders), mirrored(ResolvedRun(**orders["run"])):
    if orders["run"]["settings"].get("engine") == "fairseq":
        from textkiln.interop.engine.launch import start_fairseq

        train(job, orders, start_fairseq)
    else:
        train(job, orders)
