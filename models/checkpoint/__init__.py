"""Reading checkpoints. Only `weights` imports MLX."""
