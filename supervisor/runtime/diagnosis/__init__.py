"""Collecting the evidence about a failure."""
