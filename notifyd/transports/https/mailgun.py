"""Mailgun's API for finished MIME messages."""

from urllib3 import encode_multipart_formdata, make_headers

from notifyd.config.relays import RelaySettings
from notifyd.transports.https.api import Request, Response
from notifyd.transports.interface import Envelope


class Api:
    takes_utf8_addresses = True
    account_errors = ()

    def __init__(self, settings: RelaySettings) -> None:
        assert settings.api_key
        self.url = (settings.url or "https://api.mailgun.net").removesuffix("/v3")
        self._domain = settings.domain
        self._key = settings.api_key.get_secret_value()

    def sending(self, envelope: Envelope) -> Request:
        message = ("message", ("message.mime", envelope.data, "message/rfc822"))
        return self._post(*encode_multipart_formdata([*(("to", each) for each in envelope.recipients), message]))

    def checking(self) -> Request:
        """A sending key may do nothing but send. So this is a send with no recipient and no message."""
        return self._post(*encode_multipart_formdata({"o:testmode": "yes"}))

    def mail_id(self, response: Response) -> object:
        return response.fields.get("id")

    def words(self, response: Response) -> str:
        hint = "; check api_key and domain, and url for an account in the EU" if response.status == 401 else ""
        return f"{response.fields.get('message', '')}{hint}"

    def checked(self, response: Response) -> str | None:
        return f"the key is taken for {self._domain}" if response.status == 400 else None

    def _post(self, body: bytes, content_type: str) -> Request:
        login = make_headers(basic_auth=f"api:{self._key}")["authorization"]
        headers = {"Authorization": login, "Content-Type": content_type}
        url = f"{self.url}/v3/{self._domain}/messages.mime"
        return Request("POST", url, headers, body, (self._key, login.removeprefix("Basic ")))
