"""The score table and the report page."""
