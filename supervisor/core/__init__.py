"""The lifecycle as a state machine with no I/O and no clock, and the rules around it."""
