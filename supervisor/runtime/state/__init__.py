"""Holding the ranks' training state across attempts, on other nodes, and on disk."""
