"""A relay's dialer, with its rotated refresh token kept in the database. The daemon and `check` both log in so."""

import contextlib

from notifyd.config.relays import OAuth2Settings, RelaySettings
from notifyd.runtime.log import log
from notifyd.store.database import Database, DatabaseError
from notifyd.store.tokens import StoredToken
from notifyd.transports.oauth import Tokens
from notifyd.transports.smtp.dialer import Dialer


def dialer_for(relay: RelaySettings, database: Database) -> Dialer:
    return Dialer(relay, tokens_for(relay.oauth2, relay.name, relay.timeout, database) if relay.oauth2 else None)


def tokens_for(oauth2: OAuth2Settings, name: str, timeout: float, database: Database) -> Tokens:
    kept = _KeptToken(oauth2.refresh_token.get_secret_value(), name, database) if oauth2.refresh_token else None
    return Tokens(oauth2, timeout, kept)


class _KeptToken:
    def __init__(self, token: str, relay: str, database: Database) -> None:
        self._token = token
        self._relay = relay
        self._stored = StoredToken(database, token)
        self._is_saved = True

    def latest(self) -> str:
        """Another daemon may have rotated it."""
        if self._is_saved:
            with contextlib.suppress(DatabaseError):
                self._token = self._stored.load() or self._token
        return self._token

    def rotate(self, token: str) -> None:
        self._token, self._is_saved = token, False
        if error := self._save():
            log.warning("refresh_token_not_saved", relay=self._relay, error=error)

    def keep(self) -> None:
        if not self._is_saved:
            self._save()

    def _save(self) -> str | None:
        try:
            self._stored.save(self._token)
        except DatabaseError as error:
            return str(error)
        self._is_saved = True
        return None
