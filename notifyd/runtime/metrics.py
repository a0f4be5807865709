"""What the daemon counts as it works. The queue's own figures are read when they are scraped."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

REGISTRY = CollectorRegistry()
TRY_OUTCOMES = ("sent", "deferred", "rejected", "uncertain")

outcomes = Counter(
    "notifyd_messages", "Rows that this daemon brought to a final status.", ["status"], registry=REGISTRY
)
tries = Counter("notifyd_attempts", "SMTP transactions, by outcome.", ["outcome"], registry=REGISTRY)
route_tries = Counter("notifyd_route_attempts", "The same, by route.", ["route", "outcome"], registry=REGISTRY)
latency = Histogram(
    "notifyd_send_latency_seconds",
    "From a row's INSERT to the relay's acceptance.",
    buckets=(0.01, 0.025, 0.1, 0.25, 1, 5, 15, 60, 300, 900, 3600, 21600, 86400),
    registry=REGISTRY,
)
doubts_settled = Counter("notifyd_doubts_settled", "Mails in doubt that a receipt proved sent.", registry=REGISTRY)
relay_up = Gauge("notifyd_relay_up", "0 from relay_down until relay_up.", ["relay"], registry=REGISTRY)
mailbox_up = Gauge("notifyd_mailbox_up", "0 from mailbox_down until mailbox_up.", ["mailbox"], registry=REGISTRY)
last_success = Gauge(
    "notifyd_job_last_success_timestamp_seconds",
    "When the job last finished a run, or made progress in a long one.",
    ["task"],
    registry=REGISTRY,
)
job_interval = Gauge("notifyd_job_interval_seconds", "How often the job runs.", ["task"], registry=REGISTRY)
