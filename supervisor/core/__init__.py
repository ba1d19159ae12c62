"""The decisions about a job, with no I/O and no clock. Start at `lifecycle/table.py`."""
