"""`notifyd web`, a separate process. It serves the public unsubscribe link, and the pages for support staff."""
