"""The supervisor's side of the probe: what the job's processes report, and what follows from it."""
