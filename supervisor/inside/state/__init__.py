"""`keep_state`: copying a rank's training state into memory that the supervisor holds, and resuming from it."""
