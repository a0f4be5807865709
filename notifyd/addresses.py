"""Reading address lists as people type them.

The standard library's parsers guess, and drop what they can't read. This one reads all of it or refuses.
"""

import re
from email.errors import HeaderParseError
from email.header import decode_header, make_header
from typing import NamedTuple

import idna

from notifyd.text import excerpt

MAX_NAME_BYTES = 400  # fits on one header line however it must be quoted or encoded
MAX_LOCAL_PART_BYTES = 64
MAX_ADDRESS_BYTES = 254
MAX_ENTRY_LENGTH = 2000

_QUOTED = r'"(?:[^"\\]|\\.)*+"'
_COMMENT = r"\([^()]*+\)"
_ENTRY = re.compile(rf'(?:{_QUOTED}|{_COMMENT}|[^,;"(]++|["(])++', re.DOTALL)
_NAME_FIRST = re.compile(rf'(?P<name>(?:{_QUOTED}|[^"<>])*+)<(?P<address>(?:{_QUOTED}|[^"<>])*+)>', re.DOTALL)
_NAME_LAST = re.compile(r"(?P<address>[^()]*+)\((?P<name>[^()]*+)\)")
_ATOM = r"[A-Za-z0-9!#$%&'*+/=?^_`{|}~\x80-\U0010ffff-]+"
_LOCAL_PART = re.compile(rf'{_ATOM}(?:\.{_ATOM})*|"(?:[ !#-;=?-\[\]-~])+"')
_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_DOMAIN = re.compile(rf"{_LABEL}(?:\.{_LABEL})*")


class AddressError(ValueError):
    pass


class Mailbox(NamedTuple):
    name: str
    address: str
    """As it goes on the wire: the domain is lower-case ASCII."""

    @property
    def domain(self) -> str:
        return self.address.rpartition("@")[2]


def parse_list(text: str) -> list[Mailbox]:
    """Every mailbox in a list separated by commas or semicolons."""
    entries = (entry.strip() for entry in _ENTRY.findall(text))
    return [_mailbox(entry) for entry in entries if entry]


def parse_one(text: str) -> Mailbox:
    mailboxes = parse_list(text)
    if len(mailboxes) != 1:
        raise AddressError(f"needs exactly one address, and has {len(mailboxes)}")
    return mailboxes[0]


def ascii_domain(domain: str) -> str:
    """The IDNA 2008 form. Python's own codec is IDNA 2003, which turns straße into strasse."""
    try:
        encoded = domain.lower() if domain.isascii() else idna.encode(domain, uts46=True).decode()
    except UnicodeError:
        encoded = ""
    if not _DOMAIN.fullmatch(encoded):
        raise AddressError("has no valid domain")
    return encoded


def _mailbox(entry: str) -> Mailbox:
    try:
        if len(entry) > MAX_ENTRY_LENGTH:
            raise AddressError("is too long for an address")
        if named := _NAME_FIRST.fullmatch(entry) or _NAME_LAST.fullmatch(entry):
            address = named["address"].strip()
            return Mailbox(_name(named["name"].strip(), address), _address(address))
        return Mailbox("", _address(entry))
    except AddressError as error:
        raise AddressError(f"'{excerpt(entry, 120)}' {error}") from None


def _address(text: str) -> str:
    local_part, at, domain = text.rpartition("@")
    if not at:
        raise AddressError("is not an address (a name with a comma needs double quotes round it)")
    if not (_LOCAL_PART.fullmatch(local_part) and local_part.isprintable()) or "=?" in local_part:
        raise AddressError("is not a valid address")
    address = f"{local_part}@{ascii_domain(domain)}"
    if len(local_part.encode()) > MAX_LOCAL_PART_BYTES or len(address.encode()) > MAX_ADDRESS_BYTES:
        raise AddressError(f"is over {MAX_LOCAL_PART_BYTES} bytes before the @, or {MAX_ADDRESS_BYTES} in all")
    return address


def _name(text: str, address: str) -> str:
    if "@" in re.sub(f"{_QUOTED}|{_COMMENT}", "", text) and text.lower() != address.lower():
        raise AddressError("looks like two addresses with no comma between them")
    if '"' in text:
        text = re.sub(_QUOTED, lambda quoted: re.sub(r"(?s)\\(.)", r"\1", quoted[0][1:-1]), text, flags=re.S)
    elif text.startswith("=?"):
        text = _decoded(text)
    if len(text.encode(errors="replace")) > MAX_NAME_BYTES:
        raise AddressError(f"has a name of over {MAX_NAME_BYTES} bytes")
    return text


def _decoded(name: str) -> str:
    """Helpers such as email.utils.formataddr hand applications a name that is encoded already."""
    try:
        return str(make_header(decode_header(name)))
    except (HeaderParseError, LookupError, ValueError):
        return name
