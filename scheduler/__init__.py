"""What runs next, and the worker process that runs it."""
