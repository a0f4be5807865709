"""`notifyd web`, a process of its own: the unsubscribe link for the public, and the pages for support."""
