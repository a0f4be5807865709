"""`notifyd demo`: the real daemon against a throwaway PostgreSQL and inbox, all on loopback."""
