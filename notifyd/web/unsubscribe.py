"""The public listener. It serves the unsubscribe link, and nothing else."""

from pathlib import Path

import jinja2
from flask import Flask, Response, request
from werkzeug.exceptions import HTTPException, NotFound

from notifyd.runtime.log import log
from notifyd.store import suppressions
from notifyd.store.database import Database, DatabaseDown, DatabaseError
from notifyd.suppression.links import LinkTokens

_OWN_PAGE = Path(__file__).with_name("templates") / "unsubscribe.html"
_HEADERS = {
    # A site's own page may use its styles, fonts and logo.
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline' https:; img-src https: data:;"
    " font-src https:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "X-Robots-Tag": "noindex",
}


def unsubscribe_app(database: Database, page: Path | None) -> Flask:
    """Raises jinja2.TemplateError if the page can't be used."""
    page = page or _OWN_PAGE
    pages = jinja2.Environment(loader=jinja2.FileSystemLoader(page.parent, "utf-8-sig"), autoescape=True)
    pages.get_template(page.name)
    tokens = LinkTokens(database)
    app = Flask("unsubscribe", root_path=str(_OWN_PAGE.parent), static_folder=None)
    app.url_map.merge_slashes = False  # merging would redirect

    @app.route("/<path:path>", methods=["GET", "POST"], provide_automatic_options=False)
    def link(path: str) -> str:
        """The token is the path's last part, so a proxy may keep its prefix or strip it."""
        if not (subscription := tokens.read(path.rpartition("/")[2])):
            raise NotFound
        row_id, address, category, locale = subscription
        state = "asking"
        if request.method == "POST":
            wanted = "undo" in request.form
            state = "subscribed" if wanted else "unsubscribed"
            if suppressions.set_subscribed(database, row_id, address, category, wanted=wanted):
                facts = {"id": row_id, "address": address, "category": category}
                if wanted:
                    log.info("unsubscribe_undone", **facts)
                else:
                    log.info("feedback_received", kind="unsubscribed", **facts)
        return pages.get_template(page.name).render(state=state, category=category, locale=locale)

    @app.errorhandler(Exception)
    def failed(error: Exception) -> Response:
        if isinstance(error, HTTPException):
            return Response("Not found.\n", 404, mimetype="text/plain")
        # Flask's own log line would have the token in it.
        if not isinstance(error, DatabaseError):
            log.error("request_failed", exc_info=error)
        elif not isinstance(error, DatabaseDown):
            log.error("request_failed", error=str(error))
        words = "This doesn't work at the moment. Please try again in a few minutes.\n"
        return Response(words, 503, {"Retry-After": "60"}, mimetype="text/plain")

    @app.after_request
    def with_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    return app
