"""Copies each process's stdout and stderr to the console and the log files."""
