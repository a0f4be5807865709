"""A scriptable SMTP server. Like a real one, it keeps a mail only once it has read the final dot.

`relay.script` is called with a Step before each reply. It may block. It returns None for the usual reply,
another reply, DROP or KEEP_AND_DROP.
"""

import email
import email.policy
import re
from base64 import b64decode, b64encode
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from tests.support.network import Server

DROP = object()
KEEP_AND_DROP = object()
CHALLENGE = b"<1234.5678@relay.example>"
EXTENSIONS = ("PIPELINING", "8BITMIME", "SMTPUTF8", "SIZE 50000000")


@dataclass
class Mail:
    mail_from: str = ""
    options: list = field(default_factory=list)
    recipients: list = field(default_factory=list)
    data: bytes = b""
    secure: bool = False
    login: tuple | None = None

    @cached_property
    def message(self):
        return email.message_from_bytes(self.data, policy=email.policy.default)

    def header(self, name):
        return re.search(rf"(?mi)^{name}: (.*)\r".encode(), self.data)[1].decode()


@dataclass
class Step:
    stage: str  # greeting, EHLO, STARTTLS, AUTH, MAIL, RCPT, DATA, body, dot, RSET or QUIT
    argument: str
    session: "Session"

    @property
    def mail(self):
        return self.session.mail


class Relay(Server):
    def __init__(self, *, extensions=EXTENSIONS, tls=None, implicit_tls=False):
        super().__init__()
        self.extensions = list(extensions)
        self.tls, self.implicit_tls = tls, implicit_tls
        self.script = lambda step: None
        self.mails = []
        self.commands = []
        self.connections = 0
        self.chained = 0

    def on(self, stage, action, *, times=None, to=None):
        """Script one stage, optionally for the first few times or for one recipient only."""
        earlier, uses = self.script, []

        def script(step):
            addresses = [step.argument] if stage == "RCPT" else step.mail.recipients
            if step.stage != stage or (to and to not in addresses):
                return earlier(step)
            uses.append(step)
            if times and len(uses) > times:
                return earlier(step)
            return action() if callable(action) else action

        self.script = script

    def behave(self):
        self.script = lambda step: None

    def received(self):
        """How many copies each address got."""
        return Counter(address for mail in list(self.mails) for address in mail.recipients)

    def count(self, verb):
        return sum(command.startswith(verb) for command in list(self.commands))

    def serve(self, sock):
        self.connections += 1
        session = Session(self, sock)
        try:
            session.converse()
        finally:
            self.sockets.discard(session.sock)
            session.sock.close()


class Session:
    def __init__(self, relay, sock):
        self.relay, self.sock = relay, sock
        self.unread = b""
        self.mail = Mail()
        self.accepted = 0
        self.secure = False
        self.login = None

    def converse(self):
        if self.relay.implicit_tls:
            self.start_tls()
        if not self.reply("greeting", "", "220 relay.example ESMTP"):
            return
        while True:
            line = self.read_until(b"\r\n").decode()
            self.relay.commands.append(line)
            verb, _, argument = line.partition(" ")
            getattr(self, f"on_{verb.lower()}", self.on_unknown)(argument)

    def reply(self, stage, argument, usual, on_success=lambda: None):
        """Tells whether the reply was a positive one."""
        answer = self.relay.script(Step(stage, argument, self)) or usual
        if answer is KEEP_AND_DROP:
            on_success()
        if answer in (DROP, KEEP_AND_DROP):
            raise ConnectionAbortedError
        data = answer.encode() if isinstance(answer, str) else answer
        if positive := data[:1] in b"23":
            on_success()
        self.sock.sendall(data + b"\r\n")
        if data.startswith((b"421", b"221")):
            raise ConnectionAbortedError
        return positive

    def read_until(self, end):
        pieces, tail = [], self.unread
        while end not in tail:
            pieces.append(tail[:-4])
            if not (data := self.sock.recv(1 << 18)):
                raise ConnectionResetError
            tail = tail[-4:] + data
        last, _, self.unread = tail.partition(end)
        return b"".join([*pieces, last])

    def start_tls(self):
        self.relay.sockets.discard(self.sock)
        self.sock = self.relay.tls.wrap_socket(self.sock, server_side=True)
        self.relay.sockets.add(self.sock)
        self.secure = True

    def on_ehlo(self, name):
        offers = ["relay.example", *self.relay.extensions, *["STARTTLS"] * bool(self.relay.tls and not self.secure)]
        self.reply("EHLO", name, "".join(f"250-{offer}\r\n" for offer in offers) + "250 HELP")

    def on_helo(self, name):
        self.reply("HELO", name, "250 relay.example")

    def on_starttls(self, _):
        if self.reply("STARTTLS", "", "220 Go ahead"):
            self.start_tls()

    def on_auth(self, argument):
        mechanism, _, first = argument.partition(" ")
        if mechanism == "LOGIN":
            self.login = (mechanism, self.challenge("VXNlcm5hbWU6"), self.challenge("UGFzc3dvcmQ6"))
        elif mechanism == "CRAM-MD5":
            self.login = (mechanism, *self.challenge(b64encode(CHALLENGE).decode()).split())
        else:
            response = b64decode(first).decode() if first else self.challenge("")
            pattern = "\0(.*)\0(.*)" if mechanism == "PLAIN" else "user=(.*)\1auth=Bearer (.*)\1\1"
            self.login = (mechanism, *re.fullmatch(pattern, response).groups())
        self.reply("AUTH", argument, "235 2.7.0 Welcome")

    def challenge(self, text):
        self.sock.sendall(f"334 {text}\r\n".encode())
        return b64decode(self.read_until(b"\r\n")).decode()

    def on_mail(self, argument):
        address, options = re.fullmatch(r"FROM:<(.*)>(.*)", argument).groups()
        self.mail = Mail(options=options.split(), secure=self.secure, login=self.login)
        if self.reply("MAIL", address, "250 2.1.0 Ok"):
            self.mail.mail_from = address

    def on_rcpt(self, argument):
        address = re.fullmatch(r"TO:<(.*)>( NOTIFY=\S+)?", argument)[1]
        if not self.mail.mail_from:
            self.sock.sendall(b"503 5.5.1 Need MAIL first\r\n")
        elif self.reply("RCPT", address, "250 2.1.5 Ok"):
            self.mail.recipients.append(address)

    def on_data(self, _):
        if not self.reply("DATA", "", "354 Go ahead" if self.mail.recipients else "554 5.5.1 No valid recipients"):
            return
        if self.relay.script(Step("body", "", self)) is DROP:
            raise ConnectionAbortedError
        self.unread = b"\r\n" + self.unread
        self.mail.data = self.read_until(b"\r\n.\r\n").replace(b"\r\n.", b"\r\n")[2:] + b"\r\n"
        self.relay.chained += self.unread.startswith(b"MAIL")
        self.reply("dot", "", f"250 2.0.0 Queued as Q{len(self.relay.mails) + 1}", self.keep)
        self.mail = Mail()

    def keep(self):
        self.accepted += 1
        self.relay.mails.append(self.mail)

    def on_rset(self, _):
        self.mail = Mail()
        self.reply("RSET", "", "250 Ok")

    def on_quit(self, _):
        self.reply("QUIT", "", "221 Bye")

    def on_unknown(self, _):
        self.sock.sendall(b"500 5.5.2 Unknown command\r\n")
