"""Access tokens for XOAUTH2: by refresh token if there is one, else by client credentials."""

import http.client
import json
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from typing import Any, Protocol

from notifyd.config.relays import OAuth2Settings
from notifyd.config.values import is_loopback
from notifyd.model.text import excerpt, redacted
from notifyd.runtime import pulse

_RENEWAL_MARGIN = 300


class TokenError(Exception):
    pass


class RefreshToken(Protocol):
    """Some providers replace it each time that it is used."""

    def latest(self) -> str: ...

    def rotate(self, token: str) -> None: ...

    def keep(self) -> None:
        """Called at each login, in case a rotated token has yet to be stored."""


class Tokens:
    """One token for all of a relay's connections."""

    def __init__(self, settings: OAuth2Settings, timeout: float, refresh_token: RefreshToken | None) -> None:
        self._settings = settings
        self._timeout = timeout
        self._client_secret = settings.client_secret.get_secret_value() if settings.client_secret else None
        self._refresh_token = refresh_token
        self._lock = threading.Lock()
        self._token = ""
        self._renew_at = 0.0

    def get(self, *, refused: str | None = None) -> str:
        pulse.beat(waiting_up_to=2 * self._timeout)
        if not self._lock.acquire(timeout=self._timeout):
            raise TokenError("no OAuth token: the token server is slow to answer")
        try:
            if self._token in ("", refused) or time.monotonic() >= self._renew_at:
                self._renew()
            elif self._refresh_token:
                self._refresh_token.keep()
            return self._token
        finally:
            self._lock.release()

    def _renew(self) -> None:
        asked_at = time.monotonic()
        refresh_token = self._refresh_token.latest() if self._refresh_token else None
        try:
            answer = self._ask(refresh_token)
            if "access_token" not in answer:
                raise ValueError(f"{answer.get('error', 'no access_token')} {answer.get('error_description', '')}")
            lifetime = float(answer.get("expires_in") or 3600)
        except (OSError, ValueError, TypeError, http.client.HTTPException) as error:
            reason = redacted(str(error), self._client_secret, refresh_token)
            raise TokenError(f"no OAuth token from oauth2.token_url: {excerpt(reason, 300)}") from None
        self._token = str(answer["access_token"])
        self._renew_at = asked_at + lifetime - min(_RENEWAL_MARGIN, lifetime / 2)
        if self._refresh_token and (rotated := answer.get("refresh_token")) and rotated != refresh_token:
            self._refresh_token.rotate(str(rotated))

    def _ask(self, refresh_token: str | None) -> dict[str, Any]:
        form = {
            "grant_type": "refresh_token" if refresh_token else "client_credentials",
            "client_id": self._settings.client_id,
            "client_secret": self._client_secret,
            "refresh_token": refresh_token,
            "scope": self._settings.scope,
        }
        body = urllib.parse.urlencode({key: value for key, value in form.items() if value}).encode()
        local = is_loopback(urllib.parse.urlsplit(self._settings.token_url).hostname or "")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if local else None))
        try:
            response = opener.open(self._settings.token_url, body, self._timeout)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            try:
                return dict(json.loads(response.read(100_000)))
            except (ValueError, TypeError):
                return {"error": f"HTTP {response.status}, and not a JSON object"}
