"""`rankwarden exec`: running a command, and keeping track of the launches under it."""
