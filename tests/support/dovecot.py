"""A Dovecot of its own on loopback, with one mailbox. It needs no root."""

import contextlib
import grp
import itertools
import os
import pwd
import subprocess
import tempfile
from pathlib import Path

from tests.support.network import free_port, is_listening
from tests.support.waiting import until

USERNAME, PASSWORD = "bounces", "pässword"


class Dovecot(contextlib.ExitStack):
    def __init__(self, authority, maildir=None):
        super().__init__()
        self.ports = {"starttls": free_port(), "tls": free_port()}
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        self.directory.chmod(0o755)
        self.maildir = maildir or self.directory / "mail"
        self._owner = pwd.getpwnam("nobody") if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())
        self._numbers = itertools.count()
        self._ca_file = authority.file
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(self.directory / "server.pem")

    def __enter__(self):
        for folder in (self.maildir, *(self.maildir / name for name in ("new", "cur", "tmp"))):
            folder.mkdir(exist_ok=True)
            os.chown(folder, self._owner.pw_uid, self._owner.pw_gid)
        (self.directory / "dovecot.conf").write_text(self._settings())
        process = self.enter_context(subprocess.Popen(["dovecot", "-F", "-c", self.directory / "dovecot.conf"]))
        self.callback(process.terminate)
        until(lambda: all(map(is_listening, self.ports.values())))
        return self

    def imap(self, security="tls"):
        """For `[feedback.imap]`."""
        login = {"username": USERNAME, "password": PASSWORD, "ca_file": self._ca_file}
        return {"host": "127.0.0.1", "security": security, "port": self.ports[security], **login}

    def deliver(self, mail):
        name = f"{1_700_000_000 + next(self._numbers)}.test"
        (self.maildir / "tmp" / name).write_bytes(mail)
        os.chown(self.maildir / "tmp" / name, self._owner.pw_uid, self._owner.pw_gid)
        (self.maildir / "tmp" / name).rename(self.maildir / "new" / name)

    def _settings(self):
        here, user, group = self.directory, self._owner.pw_name, grp.getgrgid(self._owner.pw_gid).gr_name
        return f"""
            base_dir = {here}/run
            state_dir = {here}/state
            log_path = {here}/log
            listen = 127.0.0.1
            protocols = imap
            default_internal_user = {user}
            default_internal_group = {group}
            default_login_user = {"dovenull" if os.geteuid() == 0 else user}
            first_valid_uid = 1
            auth_mechanisms = plain xoauth2
            auth_failure_delay = 0
            ssl_cert = <{here}/server.pem
            ssl_key = <{here}/server.pem
            mail_location = maildir:{self.maildir}
            passdb {{
                driver = static
                args = password={PASSWORD}
            }}
            userdb {{
                driver = static
                args = uid={self._owner.pw_uid} gid={self._owner.pw_gid} home={self.maildir}
            }}
            service anvil {{
                chroot =
                unix_listener anvil-auth-penalty {{
                    mode = 0
                }}
            }}
            service imap-login {{
                chroot =
                inet_listener imap {{
                    port = {self.ports["starttls"]}
                }}
                inet_listener imaps {{
                    port = {self.ports["tls"]}
                }}
            }}
        """
