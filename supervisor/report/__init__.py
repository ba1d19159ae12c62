"""Folds over the journal, and their forms for people and programs."""
