from urllib.parse import urlencode

import pytest

from tests.support.network import free_port
from tests.support.web import LOGIN, PASSWORD, fetch, start_web


@pytest.fixture
def serve(site):
    """The pages run with only the rights that `notifyd grant` gives them."""
    url = site.new_role("pages")

    def serve(url=url, **web):
        site.configure(web={"listen": f"127.0.0.1:{(port := free_port())}", "password": PASSWORD, **web})
        site.cli("grant", "web", "pages")

        def get(path="", expect=200, **query):
            response = fetch(f"{get.url}{path}?{urlencode(query)}", headers=LOGIN)
            assert response.status == expect, response.text
            return response

        get.process = start_web(site, NOTIFYD_DATABASE__URL=url)
        get.port, get.url = port, f"http://127.0.0.1:{port}/"
        return get

    return serve
