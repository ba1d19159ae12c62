"""`rankwarden.launch` and `rankwarden.start`. Ranks import this package too, so this file imports nothing."""
