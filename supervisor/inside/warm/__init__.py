"""The template: one process imports the heavy libraries, and ranks and pool workers are forked from it."""
