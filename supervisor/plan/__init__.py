"""Turns flags or a job file into one frozen, validated Plan."""
