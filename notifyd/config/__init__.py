"""Settings: what they are, how they are spelt, and where they come from."""
