"""What the job runs under: Slurm, systemd. Each is a `Host` of `base.py`, and is listed in `registry.py`."""
