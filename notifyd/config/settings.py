"""Every setting, with its default. Durations are held in seconds, sizes in bytes, rates per second."""

import ssl
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator, model_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from notifyd.config.values import (
    ANY_CASE,
    DAY,
    Address,
    Count,
    DatabaseUrl,
    Domain,
    Duration,
    Host,
    ListenAddress,
    Period,
    Rate,
    Size,
    Timeout,
    TokenUrl,
    is_loopback,
)

USUAL_PORTS = {"starttls": 587, "tls": 465, "none": 25}


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)


class DatabaseSettings(Table):
    url: DatabaseUrl
    listen_url: DatabaseUrl | None = None


class MailSettings(Table):
    sender: Address
    return_path: Address | None = None
    max_size: Size = 25_000_000
    redirect_to: Address | None = None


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
    oauth2: OAuth2Settings | None = None
    ca_file: Path | None = None
    helo_name: Domain | None = None
    connections: Count = Field(default=3, le=100)
    timeout: Timeout = 30
    data_timeout: Timeout = 600
    messages_per_connection: Count = 100
    rate_limit: Rate | None = None

    @property
    def name(self) -> str:
        return f"{self.host}:{self.port}"

    @field_validator("ca_file")
    @classmethod
    def _holds_certificates(cls, path: Path | None) -> Path | None:
        try:
            ssl.create_default_context(cafile=path)
        except ssl.SSLError:
            raise ValueError(f"{path} holds no PEM certificate") from None
        except OSError as error:
            raise ValueError(f"can't read {path}: {error.strerror}") from None
        return path

    @model_validator(mode="after")
    def _login_is_whole_and_private(self) -> Self:
        if self.password and self.oauth2:
            raise ValueError("takes either password or oauth2, not both")
        if bool(self.username) != bool(self.password or self.oauth2):
            raise ValueError("needs username together with password or oauth2")
        if self.username and self.security == "none" and not is_loopback(self.host):
            raise ValueError(
                'security = "none" would send the password in plain text, which is allowed to loopback only;'
                ' use "starttls" or "tls"'
            )
        return self


class SmtpSettings(RelaySettings):
    fallback: list[RelaySettings] = []

    @property
    def relays(self) -> list[RelaySettings]:
        return [self, *self.fallback]


class DkimSettings(Table):
    domain: Domain
    selector: str = Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9._-]{0,200}$")
    private_key: SecretStr

    @field_validator("private_key")
    @classmethod
    def _is_rsa(cls, key: SecretStr) -> SecretStr:
        from dkim.crypto import UnparsableKeyError, parse_pem_private_key  # slow to import, and seldom needed

        pem = "\n".join(key.get_secret_value().splitlines()) + "\n"
        try:
            parse_pem_private_key(pem.encode())
        except (UnparsableKeyError, AssertionError, LookupError, ValueError):
            raise ValueError("must be an unencrypted RSA private key in PEM form") from None
        return SecretStr(pem)


class ProcessorSettings(Table):
    interval: Period = 60
    wake_on_insert: bool = True
    lease: Timeout = 30
    shutdown_grace: Duration = 30


class RetrySettings(Table):
    base_delay: Duration = 60
    max_delay: Duration = 6 * 3600
    max_age: Period = 5 * DAY


class JanitorSettings(Table):
    interval: Period = 600
    body_retention: Duration | None = None
    retention: Duration | None = None


class LogSettings(Table):
    level: Annotated[Literal["debug", "info", "warning", "error"], ANY_CASE] = "info"
    format: Annotated[Literal["auto", "json", "console"], ANY_CASE] = "auto"


class MetricsSettings(Table):
    listen: ListenAddress | None = None


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="NOTIFYD_",
        env_nested_delimiter="__",
        extra="forbid",
        frozen=True,
        hide_input_in_errors=True,
    )

    database: DatabaseSettings
    mail: MailSettings
    smtp: SmtpSettings
    dkim: list[DkimSettings] = []
    processor: ProcessorSettings = ProcessorSettings()
    retry: RetrySettings = RetrySettings()
    janitor: JanitorSettings = JanitorSettings()
    log: LogSettings = LogSettings()
    metrics: MetricsSettings = MetricsSettings()

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """The loader merges the environment in itself, so that either form of a secret overrides the other."""
        return (init_settings,)
