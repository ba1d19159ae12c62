"""Samples each rank's pace and use of the machine, and looks for stragglers."""
