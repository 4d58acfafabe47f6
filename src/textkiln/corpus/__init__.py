"""From raw files to split, sentence-divided text."""
