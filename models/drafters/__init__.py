"""Cheap guesses at the next few tokens, which the model then checks in one step."""
