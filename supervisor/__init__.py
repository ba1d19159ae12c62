"""A process-lifecycle supervisor for multi-worker ML jobs."""
