"""Opening a session with a relay: the greeting, TLS and the login. Errors say what to change."""

import socket
import ssl
from base64 import b64encode
from functools import cached_property

from notifyd.addresses import AddressError, ascii_domain
from notifyd.config.settings import RelaySettings
from notifyd.config.values import is_loopback
from notifyd.smtp.faults import Reply
from notifyd.smtp.oauth import TokenError, Tokens
from notifyd.smtp.session import Session
from notifyd.smtp.wire import ConnectionLost, Silence, Wire
from notifyd.text import excerpt, redacted

_USE_TLS = 'a port that speaks TLS from the start, as 465 does, needs security = "tls"'
_USE_STARTTLS = 'a port that starts in plain text, as 587 does, needs security = "starttls"'

Extensions = dict[str, str]


class RelayUnavailable(Exception):
    pass


class Dialer:
    def __init__(self, settings: RelaySettings) -> None:
        self._settings = settings
        self._tokens = settings.oauth2 and Tokens(settings.oauth2, settings.timeout)

    def dial(self) -> Session:
        """Raises RelayUnavailable."""
        settings, wire = self._settings, None
        try:
            wire = Wire(settings.host, settings.port, settings.timeout)
            extensions = self._greet(wire)
            if settings.username:
                self._log_in(wire, settings.username, extensions.get("AUTH", "").split())
            return Session(wire, extensions, settings)
        except (ConnectionLost, TokenError, RelayUnavailable) as error:
            if wire:
                wire.close()
            hint = {(465, False): _USE_TLS, (587, True): _USE_STARTTLS}.get((settings.port, settings.security == "tls"))
            raise RelayUnavailable(f"{error}; {hint}" if hint and hint not in str(error) else str(error)) from None

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context(cafile=self._settings.ca_file)

    def _greet(self, wire: Wire) -> Extensions:
        security = self._settings.security
        if security == "tls":
            self._start_tls(wire)
        try:
            _expect(wire.read(), "the relay turned the connection away")
        except Silence as silence:
            raise RelayUnavailable(f"no greeting, {silence}" + (f"; {_USE_TLS}" if security != "tls" else "")) from None
        extensions = self._hello(wire)
        if security == "starttls":
            if "STARTTLS" not in extensions:
                raise RelayUnavailable(
                    'the relay doesn\'t offer STARTTLS; set security = "none" only if plain text is acceptable'
                )
            _expect(_ask(wire, "STARTTLS"), "STARTTLS refused")
            self._start_tls(wire)
            extensions = self._hello(wire)
        return extensions

    def _start_tls(self, wire: Wire) -> None:
        try:
            wire.start_tls(self._tls, self._settings.host)
        except ssl.SSLCertVerificationError as error:
            raise RelayUnavailable(
                f"TLS certificate not trusted: {error.verify_message}; check host, or name its issuer in ca_file"
            ) from None
        except OSError as error:
            reason = getattr(error, "reason", None) or error.strerror or "timed out"
            hint = f"; {_USE_STARTTLS}" if self._settings.security == "tls" else ""
            raise RelayUnavailable(f"TLS handshake failed: {reason}{hint}") from None

    def _hello(self, wire: Wire) -> Extensions:
        name = self._settings.helo_name or _own_name(wire.local_address)
        wire.write(f"EHLO {name}\r\n".encode())
        code, lines = wire.read_lines()
        if code in (500, 502):
            _expect(_ask(wire, f"HELO {name}"), "HELO refused")
            return {}
        _expect(Reply(code, excerpt(" ".join(lines))), "EHLO refused")
        offers = (line.upper().replace("=", " ").partition(" ") for line in reversed(lines[1:]))
        return {keyword: value for keyword, _, value in offers}

    def _log_in(self, wire: Wire, username: str, offered: list[str]) -> None:
        if self._settings.security == "none" and not is_loopback(wire.peer_address):
            raise RelayUnavailable("no login in plain text: the host's address is not a loopback one")
        usable = [each for each in (["XOAUTH2"] if self._tokens else ["PLAIN", "LOGIN"]) if each in offered]
        if not usable:
            raise RelayUnavailable(
                f"no way to log in: the relay offers AUTH {excerpt(' '.join(offered)) or 'not at all'};"
                " check security, or remove username"
            )
        if self._tokens:
            token = self._tokens.get()
            reply = _xoauth2(wire, username, token)
            if reply.code >= 500:  # a token can be revoked before its time
                reply = _xoauth2(wire, username, self._tokens.get(refused=token))
            _expect(reply, "login refused (check username and the oauth2 settings)")
            return
        assert self._settings.password
        password = self._settings.password.get_secret_value()
        if usable[0] == "PLAIN":
            reply = _authenticate(wire, "PLAIN", password, first=f"\0{username}\0{password}")
        else:
            reply = _authenticate(wire, "LOGIN", password, answers=(username, password))
        _expect(reply, "login refused (check username and password)")


def _xoauth2(wire: Wire, username: str, token: str) -> Reply:
    # A refusal comes as a challenge, and the final reply only after an empty answer to that.
    return _authenticate(wire, "XOAUTH2", token, first=f"user={username}\1auth=Bearer {token}\1\1", answers=("",))


def _authenticate(wire: Wire, mechanism: str, secret: str, *, first: str = "", answers: tuple[str, ...] = ()) -> Reply:
    wire.write(f"AUTH {mechanism} {_base64(first)}".strip().encode() + b"\r\n")
    code, lines = wire.read_lines()
    for answer in answers:
        if code == 334:
            wire.write(f"{_base64(answer)}\r\n".encode())
            code, lines = wire.read_lines()
    return Reply(code, excerpt(redacted(" ".join(lines), secret, _base64(secret), _base64(first))))


def _base64(text: str) -> str:
    return b64encode(text.encode()).decode()


def _ask(wire: Wire, command: str) -> Reply:
    wire.write(f"{command}\r\n".encode())
    return wire.read()


def _expect(reply: Reply, otherwise: str) -> None:
    if not reply.ok:
        raise RelayUnavailable(f"{otherwise}: {reply}")


def _own_name(address: str) -> str:
    """The host's name if it is a full one, else its address as RFC 5321 asks. No DNS look-up, which can hang."""
    try:
        if "." in (name := ascii_domain(socket.gethostname())):
            return name
    except AddressError:
        pass
    return f"[IPv6:{address}]" if ":" in address else f"[{address}]"
