"""The inference protocols, each a thin adapter over `serving.generation`."""
