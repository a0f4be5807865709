"""A rotated OAuth refresh token, kept for the next start and for other daemons."""

from base64 import urlsafe_b64encode
from hashlib import sha256

from notifyd.store.database import Database

_LOAD = "SELECT encrypted FROM notifyd.refresh_tokens WHERE id = %(id)s"
_SAVE = """
    INSERT INTO notifyd.refresh_tokens (id, encrypted) VALUES (%(id)s, %(encrypted)s)
    ON CONFLICT (id) DO UPDATE SET encrypted = excluded.encrypted
"""


class StoredToken:
    """Encrypted with the token in the settings. So a backup doesn't reveal it, and a new token there starts again."""

    def __init__(self, database: Database, first_token: str) -> None:
        from cryptography.fernet import Fernet  # slow to import, and seldom needed

        self._database = database
        self._id = sha256(f"id {first_token}".encode()).hexdigest()
        self._cipher = Fernet(urlsafe_b64encode(sha256(f"key {first_token}".encode()).digest()))

    def load(self) -> str | None:
        from cryptography.fernet import InvalidToken

        try:
            return self._cipher.decrypt(self._database.value(_LOAD, {"id": self._id}) or b"").decode()
        except InvalidToken:
            return None

    def save(self, token: str) -> None:
        self._database.execute(_SAVE, {"id": self._id, "encrypted": self._cipher.encrypt(token.encode())})
