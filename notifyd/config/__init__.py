"""Settings: their keys, their value formats, and loading them."""
