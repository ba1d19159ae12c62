"""The state machine: when processes start, stop and restart."""
