"""`notifyd demo` and `notifyd dev`: the real daemon against a throwaway PostgreSQL and inbox, all on loopback."""
