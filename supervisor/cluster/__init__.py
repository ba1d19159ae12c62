"""Agreement between the nodes of a job, over a store that already exists. Only `stores/` does I/O."""
