"""Linux: spawning, reaping, containment, /proc and the hardware."""
