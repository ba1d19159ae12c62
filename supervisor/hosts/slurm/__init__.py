"""Slurm: the supervisor as a task of a step, and `rankwarden slurm` in the batch script."""
