"""Rules for a job that is running: whether it has hung, and when a process that will not exit is killed."""
