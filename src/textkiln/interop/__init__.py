"""fairseq and Megatron: their checkpoints, data folders and flags, and fairseq as the trainer."""
