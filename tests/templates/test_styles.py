import pytest

from notifyd.demo.process import EXAMPLE_TEMPLATES
from notifyd.templates.styles import with_styles_inline

XHTML = '<!DOCTYPE html PUBLIC "-//W3C//DTD XHTML 1.0 Transitional//EN" "xhtml1-transitional.dtd">'
GUARDED = (
    "<!--[if !mso]><!--><style>@font-face { font-family: A; src: local(A) } h1 { color: teal }</style><!--<![endif]-->"
)
SHEETS = [
    ".phone { display: none !important } @media (max-width: 500px) { .phone { display: block !important } }",
    "p { color: #111 } h1 { color: #222 } @media (prefers-color-scheme: dark) { p { color: #eee } }",
    "p { margin-top: 5px; line-height: 3 } @media (max-width: 500px) { .phone { margin: 9px; font: 9px serif } }",
    "a { color: red } a:hover, a:link { color: blue } a[x-apple-data-detectors] { color: inherit !important }",
    "p { color: #111 } [data-ogsc] .ink { color: #eee } #outlook a { padding: 0 }",
    "p { color: red } p:has(a) { color: green } p:not(:hover) { top: 1px } p::first-line { color: blue }",
    ":root { --ink: #111 } p { color: var(--ink) } @media (prefers-color-scheme: dark) { :root { --ink: #eee } }",
    ".ink { color: red !important } p { color: blue } p, :-moz-any(p) { padding: 3px }",
    r".sm\:wide { width: 9px } @media (max-width: 500px) { .sm\:wide { width: 90% } }",
    '</style><style media="print">p { display: none }</style><style>',
    "p { margin-top: 4px } .ink { margin: 20px } .ink { margin-top: 0 } .phone { margin: 1px }",
    ".ink { border: 1px solid } .ink { border-top-width: 4px } .ink { border: 2px solid } .ink { border-left: 0 }",
    "p { color: #111; @media (prefers-color-scheme: dark) { color: #eee } } a { top: 1px } p { & a { top: 2px } }",
    "p { column-gap: 1px; width: 90px } @media (max-width: 500px) { p { gap: 2px; inline-size: 50px } }",
]
BODY = """<h1>Title</h1>
    <div data-ogsc><p class="ink sm:wide" style="padding-top: 1px">Ink <a href="x:y">link</a></p></div>
    <p class="phone">Phone</p><table><tr><td><img width="9" height="9"></td></tr></table><pre>\n\nCode</pre>"""
LOOK = """() => [document.compatMode, ...[document.body, ...document.body.querySelectorAll("*")].map(each => {
    const style = getComputedStyle(each);
    return Object.fromEntries([...style].map(name => [name, style.getPropertyValue(name)]));
})]"""


def mail(sheet):
    return f"{XHTML}<html><head>{GUARDED}<style>{sheet}</style></head><body>{BODY}</body></html>"


def looks(page, html):
    page.set_content(html)
    for width, scheme in [(1200, "light"), (360, "light"), (1200, "dark")]:
        page.set_viewport_size({"width": width, "height": 700})
        page.emulate_media(color_scheme=scheme)
        yield page.evaluate(LOOK)


def test_a_mail_looks_the_same_on_a_desktop_on_a_phone_and_in_the_dark(browser):
    page = browser.new_page()
    example = (EXAMPLE_TEMPLATES / "layout.html").read_text().replace("{% block content %}", BODY)
    for html in [*map(mail, SHEETS), example]:
        assert list(looks(page, with_styles_inline(html))) == list(looks(page, html)), html


@pytest.mark.parametrize("sheet", SHEETS)
def test_what_the_designer_wrote_stays_where_it_was(sheet):
    head = mail(sheet).partition("<body>")[0]
    assert with_styles_inline(mail(sheet)).startswith(head)


def test_only_what_another_rule_could_change_is_left_uncopied():
    inlined = with_styles_inline(mail(SHEETS[1] + " p { padding: 2px }"))
    assert ("<h1 style" in inlined, '<p class="phone" style="padding: 2px;">' in inlined) == (False, True)
    assert '<p class="phone" style="display: none;">' in with_styles_inline(mail(SHEETS[0]))
