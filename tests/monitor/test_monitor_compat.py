"""Contract tests of the private APIs of distributed that tallyboost.monitor._compat uses."""

import json
import urllib.request
from urllib.parse import urljoin

import pytest
from distributed.dashboard.scheduler import template_variables
from support import start_cpu_cluster
from tornado.web import RequestHandler

from tallyboost.monitor import _compat


@pytest.fixture(scope="module")
def client():
    with start_cpu_cluster(0, processes=False, protocol="tcp") as client:
        yield client


def fetch_text(client, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urljoin(client.dashboard_link, path)) as response:
        return response.read().decode()


def test_rpc_handler_is_callable_from_another_thread(client):
    _compat.add_rpc_handler(client.cluster.scheduler, "double_value", lambda value: 2 * value)
    coroutine = _compat.call_scheduler(client, "double_value", value=21)
    assert _compat.submit_coroutine(client, coroutine).result(60) == 42


def test_http_route_receives_its_arguments(client):
    class EchoHandler(RequestHandler):
        def initialize(self, body):
            self.body = body

        def get(self):
            self.write(self.body)

    _compat.add_http_route(client.cluster.scheduler, r"/echo\.json", EchoHandler, body={"a": 1})
    assert json.loads(fetch_text(client, "echo.json")) == {"a": 1}


def test_bokeh_page_is_served_and_linked_from_the_other_pages(client):
    documents = []

    async def add_page():
        return _compat.add_bokeh_page(scheduler, "contract", documents.append)

    scheduler = client.cluster.scheduler
    assert template_variables(scheduler)["pages"] is template_variables(scheduler)["pages"]
    assert 'href="contract"' not in fetch_text(client, "workers")
    assert client.sync(add_page)
    assert 'href="contract"' in fetch_text(client, "workers")
    assert 'href="workers"' in fetch_text(client, "contract") and len(documents) == 1
