"""`retry` and `cancel`."""
