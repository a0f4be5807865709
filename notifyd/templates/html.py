"""Preparing HTML for mail programs: inlining its styles, and making a plain-text version."""

import re

import css_inline
from inscriptis.html_engine import Inscriptis

from notifyd.mail.markup import parse_html

_INLINER = css_inline.CSSInliner(load_remote_stylesheets=False, keep_at_rules=True)


def with_styles_inline(html: str) -> str:
    return _INLINER.inline(html) if "<style" in html.lower() else html


def as_text(html: str) -> str:
    page = parse_html(html)
    # In mail, tables are for layout, and their columns would be padded out side by side.
    for element in page.iter("table", "tr", "td", "th"):
        is_cell = element.tag in ("td", "th")
        element.tag = "span" if is_cell else "div"
        if is_cell:
            element.tail = f" {element.tail or ''}"
    for link in page.iter("a"):
        address, words = link.get("href", "").strip(), link.text_content().strip()
        if address.removeprefix("mailto:") not in ("", words) and not address.startswith("#"):
            link.tail = f" ( {''.join(address.split())} ){link.tail or ''}"
    # Inscriptis decodes the text once more, and would read the &times in a link's &timestamp as an entity.
    for element in page.iter():
        element.text, element.tail = (each and each.replace("&", "&amp;") for each in (element.text, element.tail))
    lines = (line.strip() for line in Inscriptis(page).get_text().splitlines())
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip() + "\n"
