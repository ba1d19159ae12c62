"""Talking to a job from outside: its socket, and finding it in the first place."""
