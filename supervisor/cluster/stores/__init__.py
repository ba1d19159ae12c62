"""The stores through which nodes exchange messages, and the helper process that connects to one.

This package runs in the job's Python, which has torch, so it imports nothing else from rankwarden. It treats
messages as opaque text.
"""
