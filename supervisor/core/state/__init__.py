"""Decisions about kept training state: what to resume from, and when to give it up."""
