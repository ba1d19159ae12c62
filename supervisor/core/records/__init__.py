"""The data that passes in and out of the core: events, actions, evidence and outcomes."""
