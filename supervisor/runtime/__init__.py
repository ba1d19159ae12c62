"""The guardian and the supervisor: they observe processes, and carry out the core's actions. See `job.py`."""
