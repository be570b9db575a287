"""Writing checkpoints in MLX's format. `messages`, `accepted` and `destination` import no MLX."""
