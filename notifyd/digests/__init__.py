"""Many rows for one person, sent as one mail."""
