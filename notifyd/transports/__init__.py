"""The ways to reach a relay."""
