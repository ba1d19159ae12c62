"""The supervisor's side of a job on several nodes."""
