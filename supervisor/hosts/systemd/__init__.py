"""systemd: the supervisor as a service, and unit files for it."""
