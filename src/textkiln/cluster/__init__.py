"""Starting ranks, watching them, and carrying a job over Slurm's interruptions."""
