"""Settings: their schema, recipes and sweeps. Imports no torch, as every Snakefile parse loads it."""
