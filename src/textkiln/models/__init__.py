"""Building models and running them fast."""
