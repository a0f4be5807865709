"""What a job queue's user writes to send mail: kept-open aiosmtplib connections, and the standard library's MIME."""

import asyncio
from email.message import EmailMessage
from email.mime.multipart import MIMEMultipart
from email.mime.text import MIMEText
from email.utils import formatdate, make_msgid

from aiosmtplib import SMTP

from benchmarks import workload
from benchmarks.peers import REAL, SINK_PORT, TUNED
from benchmarks.peers.rendering import rendered

_idle: asyncio.Queue[SMTP] = asyncio.Queue()
for _ in range(workload.CONNECTIONS):
    _idle.put_nowait(SMTP(hostname="127.0.0.1", port=SINK_PORT, local_hostname="bench.example", start_tls=REAL))


async def send(to: str, subject: str, text: str, html: str) -> None:
    if REAL:
        subject, text, html = rendered(text)
    if TUNED:  # the older classes don't parse the headers that they are given
        message = MIMEMultipart("alternative", _subparts=[MIMEText(text), MIMEText(html, "html")])
    else:
        message = EmailMessage()
        message.set_content(text)
        message.add_alternative(html, subtype="html")
    message["From"], message["To"], message["Subject"] = workload.SENDER, to, subject
    message["Date"], message["Message-ID"] = formatdate(), make_msgid(domain="example.com")
    client = await _idle.get()
    try:
        if not client.is_connected:
            await client.connect()
        await client.send_message(message)
    finally:
        _idle.put_nowait(client)
