"""Private APIs of CPython 3.9 and later."""
