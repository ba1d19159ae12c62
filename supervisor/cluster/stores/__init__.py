"""The stores, and the helper process that holds one.

This runs in the job's Python, which has torch, so it imports nothing else of rankwarden. To a store,
a message is only text.
"""
