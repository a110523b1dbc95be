"""An S3 server on loopback that accepts any credentials."""

import os
import uuid
from types import SimpleNamespace

import pytest
from s3_support import KEY, SECRET, TABLE, TOKEN, run_server, upload_table


@pytest.fixture(scope="module")
def store():
    """`range_sizes` records each ranged request. Requests that satisfy `is_denied` get a 403."""
    s3fs = pytest.importorskip("s3fs")
    moto = pytest.importorskip("moto.server").create_backend_app("s3")
    from werkzeug.serving import make_server

    state = SimpleNamespace(range_sizes=[], is_denied=None)

    def handle_request(request, respond):
        if state.is_denied and state.is_denied(request):
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            respond("403 Forbidden", [])
            text = f"{KEY} with {TOKEN} is not allowed"
            return [f"<Error><Code>AccessDenied</Code><Message>{text}</Message></Error>".encode()]
        if byte_range := request.get("HTTP_RANGE"):
            first, last = map(int, byte_range.removeprefix("bytes=").split("-"))
            state.range_sizes.append(last + 1 - first)
        return moto(request, respond)

    server = make_server("127.0.0.1", 0, handle_request, threaded=True)
    with pytest.MonkeyPatch.context() as patch, run_server(server) as address:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patch.setenv("no_proxy", "127.0.0.1")
        state.options = {"key": KEY, "secret": SECRET, "token": TOKEN}
        state.options["endpoint_url"] = f"http://{address}"
        state.filesystem = s3fs.S3FileSystem(**state.options, skip_instance_cache=True)
        yield state


@pytest.fixture
def bucket(store):
    """The URL of a new bucket, whose `data` prefix has TABLE partitioned by day."""
    store.is_denied, name = None, uuid.uuid4().hex
    store.filesystem.mkdir(name)
    for day in range(3):
        rows = TABLE.slice(4000 * day, 4000).drop_columns("day")
        upload_table(store, f"{name}/data/day={day}/part", rows)
    store.filesystem.pipe(f"{name}/data/_SUCCESS", b"done")
    return f"s3://{name}"
