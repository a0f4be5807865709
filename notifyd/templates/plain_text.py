"""A mail's text part, made from its HTML."""

import re

import css_inline
import lxml.html
from inscriptis.css_profiles import CSS_PROFILES
from inscriptis.html_engine import Inscriptis
from inscriptis.model.config import ParserConfig

from notifyd.mail.markup import parse_html

_LIKE_A_BROWSER = ParserConfig(css=CSS_PROFILES["strict"])
_HIDING = re.compile(
    r"(?:^|;)\s*(?:display\s*:\s*none|visibility\s*:\s*hidden|(?:max-height|opacity)\s*:\s*0[a-z]*)\s*(?:!|;|$)", re.I
)
# Preview text is followed by a run of characters that take no room.
_PADDING = re.compile("(?:[\u034f\u200b-\u200d\ufeff\xad][\\s\u2007]{0,20}){3,}")


def as_text(html: str) -> str:
    page = parse_html(css_inline.inline(html, load_remote_stylesheets=False) if "<style" in html.lower() else html)
    for element in list(page.iterdescendants()):
        if "hidden" in element.attrib or _HIDING.search(element.get("style", "")):
            element.drop_tree()
    # In mail, tables are for layout, and their columns would be padded out side by side.
    for element in page.iter("table", "tr", "td", "th"):
        is_cell = element.tag in ("td", "th")
        element.tag = "span" if is_cell else "div"
        if is_cell:
            element.tail = f" {element.tail or ''}"
    for link in page.iter("a"):
        _spell_out(link)
    # Inscriptis decodes the text once more, and would read the &times in a link's &timestamp as an entity.
    for element in page.iter():
        element.text, element.tail = (each and each.replace("&", "&amp;") for each in (element.text, element.tail))
    lines = (line.strip() for line in _PADDING.sub("", Inscriptis(page, _LIKE_A_BROWSER).get_text()).splitlines())
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip() + "\n"


def _spell_out(link: lxml.html.HtmlElement) -> None:
    if not link.text_content().strip():
        link.text = " ".join(image.get("alt", "") for image in link.iter("img"))
    address = re.sub(r"[\t\r\n]+ *", "", link.get("href", "").strip())  # as a browser does, and their indentation
    if address.removeprefix("mailto:") not in ("", link.text_content().strip()) and not address.startswith("#"):
        link.tail = f" ( {address.replace(' ', '%20')} ){link.tail or ''}"
