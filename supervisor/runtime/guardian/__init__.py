"""The outer process, which the user starts and which outlives the supervisor."""
