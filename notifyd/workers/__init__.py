"""The daemon's two scheduled jobs: the processor sends mail, and the janitor archives it."""
