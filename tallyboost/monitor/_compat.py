"""Private APIs of distributed. tests/monitor/test_monitor_compat.py covers each."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from tornado.ioloop import IOLoop
from tornado.web import RequestHandler

if TYPE_CHECKING:
    from bokeh.document import Document
    from distributed import Client, Scheduler


def add_rpc_handler(scheduler: Scheduler, operation: str, handler: Callable[..., object]) -> None:
    """Make `scheduler` answer the remote call `operation` with `handler`."""
    scheduler.handlers[operation] = handler


async def call_scheduler(client: Client, operation: str, **arguments: object) -> Any:
    """Call the handler of `operation` with `arguments`. Await this on `client`'s event loop."""
    return await getattr(client.scheduler, operation)(**arguments)


def submit_coroutine(client: Client, coroutine: Coroutine[Any, Any, None]) -> Future[None]:
    """Schedule `coroutine` on `client`'s event loop, from any thread."""
    loop: Any = client.loop  # declared without asyncio_loop
    return asyncio.run_coroutine_threadsafe(coroutine, loop.asyncio_loop)


def add_http_route(
    scheduler: Scheduler, pattern: str, handler: type[RequestHandler], **arguments: object
) -> None:
    """Serve the paths that match `pattern` with `handler`, initialized with `arguments`."""
    scheduler.http_application.add_handlers(".*", [(pattern, handler, arguments)])


def add_bokeh_page(scheduler: Scheduler, route: str, populate: Callable[[Document], None]) -> bool:
    """Add the page `route` to `scheduler`'s dashboard. `populate` fills each session's document.

    Returns False if the scheduler has no dashboard.
    """
    from bokeh.server.tornado import BokehTornado
    from distributed.dashboard.components.scheduler import env
    from distributed.dashboard.core import BokehApplication
    from distributed.dashboard.scheduler import template_variables

    server = scheduler.http_application
    dashboard = next((app for app in server.applications if isinstance(app, BokehTornado)), None)
    if dashboard is None:
        return False

    def build_document(scheduler: Scheduler, variables: dict, document: Document) -> None:
        populate(document)
        document.template = env.get_template("simple.html")
        document.template_variables.update(variables)

    variables = template_variables(scheduler)
    variables["pages"].append(route)  # memoized, so the navigation bar of every page has this list
    routes = {f"/{route}": build_document}
    application = BokehApplication(routes, scheduler, dashboard.prefix, variables)
    server.add_application(application)
    application.initialize(IOLoop.current())
    application.start()
    return True
