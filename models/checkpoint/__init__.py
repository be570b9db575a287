"""Reading checkpoints. `folder` does not import MLX."""
