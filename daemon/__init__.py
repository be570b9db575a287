"""The trio process: command line, settings, HTTP APIs and chat text. It never imports MLX."""
