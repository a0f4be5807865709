"""For real mail, each peer renders notifyd's own templates, with the same libraries."""

import json

import css_inline
import jinja2

from benchmarks import workload

_FILES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(workload.TEMPLATES), autoescape=jinja2.select_autoescape(), trim_blocks=True
)
_INLINER = css_inline.CSSInliner(load_remote_stylesheets=False, keep_at_rules=True)


def rendered(data: str) -> tuple[str, str, str]:
    """The subject, the text and the HTML."""
    variables = json.loads(data)
    subject, text, html = (
        _FILES.get_template(f"order/{name}").render(variables) for name in ("subject.txt", "body.txt", "body.html")
    )
    return subject, text, _INLINER.inline(html)
