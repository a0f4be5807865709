"""The settings of a relay, and of a route: `[smtp]` and each `[routes.NAME]`."""

import itertools
import json
import ssl
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, SecretStr, field_validator, model_validator

from notifyd.config.values import (
    ANY_CASE,
    AccountLimit,
    CaFile,
    Count,
    Domain,
    Duration,
    Host,
    Rate,
    Table,
    Timeout,
    TokenUrl,
    is_loopback,
    tls_context,
)
from notifyd.mail import headers
from notifyd.mail.content import InvalidMail, custom_headers
from notifyd.mail.tags import Provider

USUAL_PORTS = {"starttls": 587, "tls": 465, "none": 25}

PLAIN_TEXT_LOGIN = (
    'security = "none" would send the password in plain text, which is allowed to loopback only;'
    ' use "starttls" or "tls"'
)


class OAuth2Settings(Table):
    token_url: TokenUrl
    client_id: str
    client_secret: SecretStr | None = None
    scope: str | None = None
    refresh_token: SecretStr | None = None

    @model_validator(mode="after")
    def _has_a_grant(self) -> Self:
        if not (self.client_secret or self.refresh_token):
            raise ValueError("needs client_secret, refresh_token or both")
        return self


class RelaySettings(Table):
    host: Host
    security: Annotated[Literal["starttls", "tls", "none"], ANY_CASE] = "starttls"
    port: Count = Field(default_factory=lambda table: USUAL_PORTS[table.get("security", "starttls")], le=65535)
    username: str | None = Field(default=None, pattern=r"^[^\x00-\x1f]*$")
    password: SecretStr | None = None
    auth: Annotated[Literal["plain", "login", "cram-md5"] | None, ANY_CASE] = None
    oauth2: OAuth2Settings | None = None
    ca_file: CaFile | None = None
    tls_name: Host | None = None
    client_certificate_file: Path | None = None
    client_key_file: Path | None = None
    helo_name: Domain | None = None
    connections: Count = Field(default=3, le=100)
    timeout: Timeout = 30
    data_timeout: Timeout = 600
    messages_per_connection: Count = 100
    rate_limit: Rate | None = None
    limits: list[AccountLimit] = Field(default_factory=list)
    headers: dict[str, str] = Field(default_factory=dict)
    provider: Annotated[Provider | None, ANY_CASE] = None
    ask_for_receipts: bool = False
    receipt_wait: Duration | None = None
    name: str = Field(default_factory=lambda table: f"{table.get('host')}:{table.get('port')}")

    @field_validator("name")
    @classmethod
    def _is_a_short_line(cls, name: str) -> str:
        if not (name.strip() and name.isprintable() and len(name) <= 200):
            raise ValueError("must be one line of up to 200 characters")
        return name.strip()

    @field_validator("limits", mode="before")
    @classmethod
    def _one_limit_needs_no_brackets(cls, limits: object) -> object:
        return limits if isinstance(limits, list) else [limits]

    @field_validator("headers")
    @classmethod
    def _can_be_sent(cls, given: dict[str, str]) -> dict[str, str]:
        try:
            for name, value in custom_headers(json.dumps(given)):
                if name.lower() == "message-id":
                    raise InvalidMail(f"'{name}' must differ for each mail")
                headers.custom(name, value)
        except InvalidMail as error:
            raise ValueError(str(error).removeprefix("headers: ")) from None
        return given

    @model_validator(mode="after")
    def _client_certificate_is_usable(self) -> Self:
        if not (self.client_certificate_file or self.client_key_file):
            return self
        if not self.client_certificate_file or self.security == "none":
            raise ValueError('a client certificate needs client_certificate_file, and security "starttls" or "tls"')
        try:
            tls_context(self.ca_file, self.client_certificate_file, self.client_key_file)
        except ssl.SSLError:
            raise ValueError(
                "client_certificate_file and client_key_file need a PEM certificate and its unencrypted key"
            ) from None
        except OSError as error:
            raise ValueError(f"can't read client_certificate_file or client_key_file: {error.strerror}") from None
        return self

    @model_validator(mode="after")
    def _login_is_complete_and_encrypted(self) -> Self:
        if self.password and self.oauth2:
            raise ValueError("takes either password or oauth2, not both")
        if self.auth and not self.password:
            raise ValueError("auth is for a login with a password")
        if bool(self.username) != bool(self.password or self.oauth2):
            raise ValueError("needs username together with password or oauth2")
        if self.username and self.security == "none" and not is_loopback(self.host):
            raise ValueError(PLAIN_TEXT_LOGIN)
        return self


class SmtpSettings(RelaySettings):
    fallback: list[RelaySettings] = Field(default_factory=list)

    @property
    def relays(self) -> list[RelaySettings]:
        return [self, *self.fallback]

    def with_unique_names(self, taken: set[str]) -> Self:
        """Also adds the names to `taken`. A second account on the same host is named username@host:port."""

        def name_of(relay: RelaySettings) -> dict[str, str]:
            if relay.name in taken and "name" in relay.model_fields_set:
                raise ValueError(f'two relays have the name "{relay.name}"')
            usual = [relay.name, f"{relay.username}@{relay.name}"] if relay.username else [relay.name]
            numbered = (f"{relay.name}#{number}" for number in itertools.count(2))
            taken.add(name := next(each for each in itertools.chain(usual, numbered) if each not in taken))
            return {"name": name}

        own = name_of(self)
        fallback = [each.model_copy(update=name_of(each)) for each in self.fallback]
        return self.model_copy(update=own | {"fallback": fallback})
