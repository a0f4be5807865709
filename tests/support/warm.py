"""The work that each forked `notifyd` would otherwise repeat."""

import gc
import importlib

from notifyd.config.settings import CommonSettings, Settings

for name in (
    *("cli", "daemon.main", "daemon.endpoint", "admin.search", "admin.exporting", "admin.erasing.eraser", "web.main"),
    *("web.pages", "store.migrations", "templates.rendering", "digests.merger", "feedback.mailbox"),
    *("transports.https.transport", "transports.https.ses"),
):
    importlib.import_module(f"notifyd.{name}")
importlib.import_module("sqlalchemy.dialects.postgresql.psycopg")
for model in (CommonSettings, Settings):
    model.model_rebuild()
# Most tests have only just written their templates.
importlib.import_module("notifyd.templates.files").QUIET_SECONDS = 0.05
gc.freeze()  # or each fork would copy all of this when it first collects
