"""Which process caused a failure, and how."""
