"""The store through which torch's ranks find each other, and which the launcher serves, as torchrun does."""
