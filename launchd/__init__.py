"""Running treadle as a system service."""
