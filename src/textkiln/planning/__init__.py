"""Working out which jobs are still to do. Imports no torch."""
