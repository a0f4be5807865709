"""Reading a mail's HTML, for its text part and for the pages. Only they import this, since it needs lxml."""

import re

import lxml.html

# lxml takes no control character and no empty page, and unlike a browser, it stops at the end tags.
_UNPARSABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|</(?:html|body)\s*>", re.IGNORECASE)


def parse_html(html: str) -> lxml.html.HtmlElement:
    parser = lxml.html.HTMLParser(encoding="utf-8", remove_comments=True, huge_tree=True)
    return lxml.html.document_fromstring(f"{_UNPARSABLE.sub('', html)}<br hidden>".encode(errors="replace"), parser)
