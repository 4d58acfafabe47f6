"""`engine: fairseq`: the real fairseq-train, under our launcher and supervisor."""
