"""Logs, metrics, systemd, and the pulse that feeds its watchdog."""
