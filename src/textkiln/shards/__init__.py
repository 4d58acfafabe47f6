"""Token ids on disk, and the tables that divide them into examples."""
