"""What runs in the job's own Python processes.

That may be another Python, 3.9 or later, without rankwarden installed. So this package uses the
standard library alone, and imports nothing from the rest of rankwarden.
"""
