"""`notifyd web` as a process, plain HTTP requests to it, and nginx in front of it."""

import contextlib
import html
import http.client
import re
import subprocess
from base64 import b64encode
from urllib.parse import urlsplit

from tests.support.network import free_port, is_listening
from tests.support.site import ROOT, Daemon, environment
from tests.support.waiting import until

PASSWORD = "pässword"
LOGIN = {"Authorization": f"Basic {b64encode(f'notifyd:{PASSWORD}'.encode()).decode()}"}


def start_web(site, **variables):
    log = site.directory / f"web-{len(site.daemons)}.log"
    site.daemons.append(web := Daemon(None, ["web", "--config", site.config], log, environment(**variables)))
    web.wait_for("web_started")
    return web


def fetch(url, method="GET", body=None, headers=None, tls=None):
    """Follows no redirect. The response has `.data` and `.text`."""
    parts = urlsplit(url)
    kind, options = (http.client.HTTPSConnection, {"context": tls}) if tls else (http.client.HTTPConnection, {})
    with contextlib.closing(kind(parts.hostname, parts.port, timeout=60, **options)) as connection:
        connection.request(method, f"{parts.path}?{parts.query}".rstrip("?"), body, headers or {})
        response = connection.getresponse()
        response.data = response.read()
        response.text = response.data.decode(errors="replace")
        return response


@contextlib.contextmanager
def nginx(directory, authority, *, link_port, pages_port, webhooks_port=1):
    """deploy/nginx.conf, with only its ports and its certificate changed. Yields its URL."""
    port, certificate = free_port(), directory / "nginx.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate)
    server = (ROOT / "deploy/nginx.conf").read_text()
    for written, used in {
        "listen 443": f"listen 127.0.0.1:{port}",
        ":8025": f":{link_port}",
        ":8026": f":{pages_port}",
        ":8027": f":{webhooks_port}",
        "/etc/ssl/certs/mail.example.com.pem": certificate,
        "/etc/ssl/private/mail.example.com.key": certificate,
    }.items():
        assert written in server
        server = server.replace(written, str(used))
    paths = "".join(f"{name}_temp_path .;" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    main = f"daemon off; master_process off; pid nginx.pid; events {{}} http {{ access_log off; {paths} {server} }}"
    (directory / "nginx.conf").write_text(main)
    with subprocess.Popen(["nginx", "-e", "stderr", "-p", directory, "-c", "nginx.conf"]) as process:
        try:
            until(lambda: is_listening(port))
            yield f"https://127.0.0.1:{port}"
        finally:
            process.terminate()


def found(response):
    return [int(each) for each in re.findall(r'href="mail/(-?\d+)"', response.text)]


def words(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", getattr(page, "text", page))).split())
