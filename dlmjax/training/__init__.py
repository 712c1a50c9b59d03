"""The training step, and the driver around it."""
