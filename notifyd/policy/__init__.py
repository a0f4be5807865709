"""Every decision about sending. Nothing here has a lock, a socket, SQL or a clock."""
