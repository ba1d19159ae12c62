"""The event loop that joins the core to the system."""
