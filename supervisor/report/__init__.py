"""Summaries of the journal for people and programs: messages, the last screen, status, reports and metrics."""
