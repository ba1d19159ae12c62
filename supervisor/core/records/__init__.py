"""The data that passes in and out of the core: events, actions, journal records, messages and evidence."""
