"""What the job runs under: systemd."""
