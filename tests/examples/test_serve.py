"""The server, over a real loopback socket."""

import asyncio
import contextlib
import http.client
import json
import queue
import socket
import threading
import time

import generate
import minilm
import numpy as np
import pytest
import serve
import uvicorn

from tests.examples import miniatures, references

WORK = {"/embed": {"texts": ["red"]}, "/generate": {"prompt": "Hi", "tokens": 60}}


class Barrier:
    """A delegate that keeps runs from getting on while it is closed, and reports their errors."""

    def __init__(self):
        self.closed, self.waiting, self.errors = False, 0, queue.Queue()

    async def operator_will_begin_computation(self, op):
        self.waiting += 1
        try:
            while self.closed:
                await asyncio.sleep(0.005)
        finally:
            self.waiting -= 1

    def run_did_end(self, run):
        if run.error is not None:
            self.errors.put(run.error)


class Service:
    def __init__(self, port, barrier, writer, weights):
        self.port, self.barrier, self.writer, self.weights = port, barrier, writer, weights

    def send(self, route, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict) else body
        method = "GET" if body is None else "POST"
        connection.request(method, route, data, {"Content-Type": "application/json"})
        return contextlib.closing(connection)

    def ask(self, route, body=None):
        with self.send(route, body) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    @contextlib.contextmanager
    def stuck(self, route):
        """A connection whose run has begun, and cannot end by itself."""
        self.barrier.closed, before = True, self.barrier.waiting
        with self.send(route, WORK[route]) as connection:
            while self.barrier.waiting == before:
                time.sleep(0.005)
            yield connection


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    embedding, writing, barrier = *map(tmp_path_factory.mktemp, ["minilm", "gpt2"]), Barrier()
    weights = miniatures.write_gpt2(writing)
    embedder = asyncio.run(
        minilm.Embedder.load(miniatures.write_embedder(embedding), delegate=barrier)
    )
    writer = generate.Writer(writing, delegate=barrier)
    app = serve.make_app(embedder, writer, max_requests=2)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield Service(listener.getsockname()[1], barrier, writer, weights)
        server.should_exit = True
        thread.join()


@pytest.fixture
def service(running, caplog):
    yield running
    running.barrier.closed = False
    while json.loads(running.ask("/status")[1])["pending"]:
        time.sleep(0.01)
    assert [record.message for record in caplog.get_records("call") if record.exc_info] == []


def test_the_default_address_is_loopback():
    assert serve.parser().parse_args([]).host == "127.0.0.1"


def test_embeddings_come_in_the_order_of_the_texts(service):
    status, body = service.ask("/embed", {"texts": ["red green", ""]})
    expected = np.zeros((2, 12))
    expected[0, 2:6], expected[1, 2:4] = 0.5, np.sqrt(0.5)
    assert status == 200
    np.testing.assert_allclose(json.loads(body)["embeddings"], expected, atol=1e-6)


def test_tokens_come_as_server_sent_events(service):
    ids = service.writer.tokenize("Hello", 12)
    for _ in range(12):
        ids.append(int(references.gpt2(service.weights, ids).argmax()))
    with service.send("/generate", {"prompt": "Hello", "tokens": 12}) as connection:
        response = connection.getresponse()
        *events, last, rest = response.read().decode().split("\n\n")
    assert response.getheader("Content-Type").startswith("text/event-stream")
    assert (last, rest) == ("event: done\ndata: {}", "")
    pieces = [json.loads(event.removeprefix("data: "))["text"] for event in events]
    assert len(pieces) > 1
    assert "".join(pieces) == service.writer.tokenizer.decode(ids[5:]).rstrip("\ufffd")


@pytest.mark.parametrize("route", WORK)
def test_a_client_that_disconnects_cancels_its_run_and_frees_its_place(service, route):
    for _ in range(3):  # more than there are places
        with service.stuck(route):
            assert json.loads(service.ask("/status")[1])["pending"] == 1
        assert isinstance(service.barrier.errors.get(timeout=60), asyncio.CancelledError)
        assert json.loads(service.ask("/status")[1])["pending"] == 0


def test_overload_is_a_503_and_spares_the_requests_under_way(service):
    with service.stuck("/embed") as embedding, service.stuck("/generate") as stream:
        for route, body in WORK.items():
            assert service.ask(route, body) == (503, '{"detail":"The server is busy."}')
        service.barrier.closed = False
        assert "embeddings" in json.load(embedding.getresponse())
        assert stream.getresponse().read().endswith(b"event: done\ndata: {}\n\n")
    assert service.ask("/embed", WORK["/embed"])[0] == 200


@pytest.mark.parametrize(
    ("route", "body", "status", "reason"),
    [
        (
            "/embed",
            {"texts": ["red", "red " * 300]},
            422,
            "Text 1 has 302 tokens, and may have 256",
        ),
        ("/embed", {"texts": ["red"] * 65}, 422, "at most 64"),
        ("/embed", {"texts": []}, 422, "at least 1"),
        ("/embed", {"texts": [7]}, 422, "texts.0"),
        ("/embed", {"texts": ["\ud800"]}, 422, "texts.0"),
        ("/embed", {"texts": ["red " * 270_000]}, 413, "over 1048576 bytes"),
        ("/embed", b"{", 422, "JSON"),
        ("/generate", {"prompt": "x" * 30}, 422, "window of 64"),
        ("/generate", {"prompt": "x", "tokens": 0}, 422, "tokens"),
        ("/generate", {"prompt": "x", "temperature": float("nan")}, 422, "temperature"),
        ("/generate", {"prompt": "x", "seed": -1}, 422, "seed"),
        ("/generate", {"prompt": "x", "token": 3}, 422, "token"),
    ],
)
def test_bad_input_is_a_4xx_with_the_reason(service, route, body, status, reason):
    answered, text = service.ask(route, body)
    assert answered == status
    assert reason in json.loads(text)["detail"]
