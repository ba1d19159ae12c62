"""The supervisor's child processes, and what is known about each one."""
