"""What an application needs to queue mail."""
