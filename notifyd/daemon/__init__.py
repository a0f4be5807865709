"""The long-running process: the two jobs on their schedule, signals, wake-ups, systemd and the metrics endpoint."""
