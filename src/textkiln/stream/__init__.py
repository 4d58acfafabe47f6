"""Which example comes when, on which rank, in which micro-batch."""
