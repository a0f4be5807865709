"""A stand-in for SES's and Mailgun's APIs. Like them, it keeps a mail only once it has read the whole request.

`api.script` is called with each Mail. It may block. It returns None for the usual answer, a status with its words and
perhaps headers, a generator of bytes, DROP or KEEP_AND_DROP.
"""

import contextlib
import http.client
import io
import json
from base64 import b64decode
from collections import Counter

from werkzeug.formparser import parse_form_data

from tests.support.network import Server
from tests.support.relay import DROP, KEEP_AND_DROP, Mail

KEY = "key-0123456789abcdef"
DUMMY_AWS = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": KEY}


def settings(name, url):
    own = {"region": "eu-west-1", "access_key_id": "dummy", "secret_access_key": KEY}
    own = own if name == "ses" else {"domain": "mail.example.com", "api_key": KEY}
    return {"host": None, "port": None, "security": None, "api": name, "url": url, **own}


class Api(Server):
    def __init__(self, name, *, tls=None, mails=None):
        super().__init__()
        self.name, self.tls = name, tls
        self.mails = [] if mails is None else mails
        self.requests = []
        self.connections = self.unfinished = 0
        self.script = lambda mail: None
        self.before_the_body = lambda: None

    @property
    def settings(self):
        return settings(self.name, f"http{'s' if self.tls else ''}://127.0.0.1:{self.port}")

    def received(self):
        return Counter(address for mail in list(self.mails) for address in mail.recipients)

    def serve(self, sock):
        self.connections += 1
        with self.tls.wrap_socket(sock, server_side=True) if self.tls else contextlib.nullcontext(sock) as sock:
            reader = sock.makefile("rb")
            while line := reader.readline():
                headers = http.client.parse_headers(reader)
                if early := self.before_the_body():
                    sock.sendall(b"" if early is DROP else _response(*early))
                    return
                if len(body := reader.read(size := int(headers["Content-Length"]))) < size:
                    self.unfinished += 1
                    return
                self.requests.append((line.decode().rsplit(" ", 1)[0], headers, body))
                mail = self._mail(headers, body)
                answer = self.script(mail) or (None if mail.data else self._answer_to_a_check())
                if answer in (None, KEEP_AND_DROP):
                    self.mails.append(mail)
                if answer in (DROP, KEEP_AND_DROP):
                    return
                mail_id = f"0102018f-{len(self.mails):06}"
                accepted = {"MessageId": mail_id} if self.name == "ses" else {"id": f"<{mail_id}@mail.example.com>"}
                for piece in [_response(*answer or (200, accepted))] if isinstance(answer, tuple | None) else answer:
                    sock.sendall(piece)

    def _answer_to_a_check(self):
        return (200, {"SendingEnabled": True}) if self.name == "ses" else (400, "to parameter is missing")

    def _mail(self, headers, body):
        if self.name == "ses" and body:
            fields = json.loads(body)
            data = b64decode(fields["Content"]["Raw"]["Data"])
            return Mail(fields["FeedbackForwardingEmailAddress"], [], fields["Destination"]["ToAddresses"], data)
        given = {"CONTENT_TYPE": headers["Content-Type"], "CONTENT_LENGTH": str(len(body))}
        _, form, files = parse_form_data(given | {"wsgi.input": io.BytesIO(body)})
        return Mail(recipients=form.getlist("to"), data=files["message"].read() if files else b"")


def _response(status, fields, headers=None):
    body = json.dumps(fields if isinstance(fields, dict) else {"message": fields}).encode()
    lines = [f"{name}: {value}" for name, value in {"Content-Length": len(body), **(headers or {})}.items()]
    return "\r\n".join([f"HTTP/1.1 {status} Whatever", *lines, "", ""]).encode() + body
