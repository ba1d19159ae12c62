"""Run folders: making them, finding a job among them, reading their logs, and pruning them."""
