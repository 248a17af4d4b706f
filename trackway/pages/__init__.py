"""Self-contained HTML pages of a dataset and of a mixture."""
