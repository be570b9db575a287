"""The control socket: its routes, and the client that commands reach them with."""
