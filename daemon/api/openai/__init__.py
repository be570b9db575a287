"""OpenAI's two completion routes."""
