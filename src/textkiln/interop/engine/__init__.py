"""`engine: fairseq`: the real fairseq-train, under our launcher and supervisor."""

from textkiln.store import STORE

# Where fairseq's Python is.
FAIRSEQ_RECORD = STORE / "fairseq.json"
