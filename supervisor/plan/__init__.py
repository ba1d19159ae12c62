"""Flags or a job file in, one frozen and validated Plan out."""
