"""Who must not be mailed, and the unsubscribe link."""
