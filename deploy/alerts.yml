# Prometheus rules, for a scrape job named "notifyd". docs/operations.md says what to do about each.
groups:
  - name: notifyd
    rules:
      - alert: NotifydDown
        expr: up{job="notifyd"} == 0 or absent(up{job="notifyd"})
        for: 5m
        labels: {severity: page}
        annotations: {summary: "notifyd isn't answering. See journalctl -u notifyd."}

      - alert: NotifydMailIsLate
        expr: notifyd_oldest_due_age_seconds > 900
        labels: {severity: page}
        annotations: {summary: "A mail has been due for over 15 minutes. Run notifyd status."}

      - alert: NotifydRelayDown
        expr: notifyd_relay_up == 0
        for: 10m
        labels: {severity: page}
        annotations: {summary: "The relay {{ $labels.relay }} is down. Run notifyd check."}

      - alert: NotifydMailHeld
        expr: max by (relay, mail) (notifyd_mail_held) > 0
        for: 10m
        labels: {severity: page}
        annotations: {summary: "The relay {{ $labels.relay }} keeps refusing {{ $labels.mail }}. Run notifyd status."}

      - alert: NotifydNothingIsAccepted
        expr: >-
          sum by (route) (increase(notifyd_route_attempts_total{outcome=~"deferred|uncertain"}[20m])) > 2
          unless sum by (route) (increase(notifyd_route_attempts_total{outcome="sent"}[20m])) > 0
        for: 5m
        labels: {severity: page}
        annotations: {summary: "Tries fail on the route {{ $labels.route }}, and nothing is accepted. Run notifyd status."}

      - alert: NotifydPauseForgotten
        expr: max by (route) (notifyd_route_paused_seconds) > 4 * 3600
        labels: {severity: ticket}
        annotations: {summary: "The route {{ $labels.route }} has been paused for four hours. Run notifyd resume."}

      - alert: NotifydDatabaseDown
        expr: notifyd_database_up == 0
        for: 5m
        labels: {severity: page}
        annotations: {summary: "notifyd can't read its queue. Run notifyd check."}

      - alert: NotifydJobStalled
        expr: time() - notifyd_job_last_success_timestamp_seconds > notifyd_job_interval_seconds + 1800
        for: 10m
        labels: {severity: page}
        annotations: {summary: "The {{ $labels.task }} is half an hour overdue. Look for job_failed in the log."}

      - alert: NotifydMailGivenUp
        expr: increase(notifyd_messages_total{status=~"expired|uncertain"}[30m]) > 0
        labels: {severity: page}
        annotations: {summary: "Mail has ended {{ $labels.status }}. Run notifyd list --status {{ $labels.status }}."}

      - alert: NotifydManyRejections
        expr: sum(increase(notifyd_messages_total{status=~"rejected|partial"}[1h])) > 10
        labels: {severity: ticket}
        annotations: {summary: "Over ten mails were rejected in an hour. Run notifyd status."}

      # Providers review an account at about 5% of bounces, and mailbox hosts at 0.3% of complaints.
      - alert: NotifydManyBounces
        expr: >-
          max(notifyd_feedback_last_day{kind="bounced"} > 10)
          / sum(increase(notifyd_attempts_total{outcome="sent"}[1d])) > 0.04
        labels: {severity: ticket}
        annotations: {summary: "Over 4% of the last day's mail bounced. Run notifyd suppressions list."}

      - alert: NotifydManyComplaints
        expr: >-
          max(notifyd_feedback_last_day{kind="complained"} > 2)
          / sum(increase(notifyd_attempts_total{outcome="sent"}[1d])) > 0.001
        labels: {severity: ticket}
        annotations: {summary: "Over 0.1% of the last day's mail drew a complaint. Run notifyd suppressions list."}

      - alert: NotifydMailboxDown
        expr: notifyd_mailbox_up == 0
        for: 1h
        labels: {severity: ticket}
        annotations: {summary: "Bounces can't be read from {{ $labels.mailbox }}. Run notifyd check."}
