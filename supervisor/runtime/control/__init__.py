"""Steering and watching a running job from outside: signals, the control socket, and metrics."""
