"""The server, over a real loopback socket."""

import asyncio
import contextlib
import http.client
import json
import queue
import socket
import threading
import time

import assistants
import generate
import minilm
import numpy as np
import openai
import pytest
import serve
import uvicorn

import serrano_py as sr
from tests.examples import miniatures, references

HI = [{"role": "user", "content": "Hi"}]
WORK = {"/embed": {"texts": ["red"]}, "/generate": {"prompt": "Hi", "tokens": 60}}
OPENAI_WORK = [
    ("/v1/embeddings", {"input": "red"}),
    ("/v1/chat/completions", {"messages": HI}),
    ("/v1/chat/completions", {"messages": HI, "stream": True}),
]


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
    def __init__(self, port, barrier, writer, weights, assistant, chat_weights):
        self.port, self.barrier, self.writer, self.weights = port, barrier, writer, weights
        self.assistant, self.chat_weights = assistant, chat_weights
        url, direct = f"http://127.0.0.1:{port}/v1", openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(base_url=url, api_key="-", max_retries=0, http_client=direct)

    def chat(self, messages, **options):
        options = {"model": "any", "temperature": 0} | options
        return self.client.chat.completions.create(messages=messages, **options)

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
    def stuck(self, route, body=None):
        """A connection whose run has begun, and cannot end by itself."""
        self.barrier.closed, before = True, self.barrier.waiting
        with self.send(route, body or WORK[route]) as connection:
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
    writer = generate.load(writing, delegate=barrier)
    chatting = tmp_path_factory.mktemp("assistant", numbered=False)
    chat_weights = miniatures.write_llama(chatting)
    assistant = assistants.Assistant.load(chatting, delegate=barrier)
    app = serve.make_app(embedder, writer, assistant, max_requests=2, cache_tokens=250)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        port = listener.getsockname()[1]
        service = Service(port, barrier, writer, weights, assistant, chat_weights)
        with service.client:
            yield service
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


@pytest.mark.parametrize(("route", "body"), [*WORK.items(), *OPENAI_WORK])
def test_a_client_that_disconnects_cancels_its_run_and_frees_its_place(service, route, body):
    for _ in range(3):  # more than may be pending
        with service.stuck(route, body):
            assert json.loads(service.ask("/status")[1])["pending"] == 1
        assert isinstance(service.barrier.errors.get(timeout=60), asyncio.CancelledError)
        assert json.loads(service.ask("/status")[1])["pending"] == 0


def test_overload_is_a_503_and_spares_the_requests_under_way(service):
    with service.stuck("/embed") as embedding, service.stuck("/generate") as stream:
        for route, body in WORK.items():
            assert service.ask(route, body) == (503, '{"detail":"The server is busy."}')
        with pytest.raises(openai.InternalServerError, match="busy") as caught:
            service.chat(HI)
        assert (caught.value.status_code, caught.value.type) == (503, "server_error")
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


def test_chat_is_the_same_whole_and_streamed(service):
    expected = references.reply(service.chat_weights, "system:S;user:é;assistant:", 12)
    parts = [{"type": "text", "text": "é"}]
    messages = [{"role": "developer", "content": "S"}, {"role": "user", "content": parts}]
    whole = service.chat(messages, max_tokens=12, n=1, stop=None, presence_penalty=0.0)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = service.chat(messages, max_completion_tokens=12, **options)
    assert whole.choices[0].message.content == expected
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert chunks[0].choices[0].delta.role == whole.choices[0].message.role == "assistant"
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason == "length"
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (27, 12, 39)


def test_a_stop_string_or_the_models_own_end_is_a_stop(service, monkeypatch):
    text = references.reply(service.chat_weights, "user:Hi;assistant:", 12)
    (choice,) = service.chat(HI, stop=text[5:8]).choices
    assert (choice.message.content, choice.finish_reason) == (text.split(text[5:8])[0], "stop")
    writer = service.assistant.writer
    monkeypatch.setattr(writer, "ends", writer.tokenizer.encode(text[5]).ids)
    (choice,) = service.chat(HI).choices
    assert (choice.message.content, choice.finish_reason) == (text.split(text[5])[0], "stop")


def test_a_seed_fixes_a_sampled_reply(service):
    replies = [service.chat(HI, max_tokens=20, temperature=2, seed=seed) for seed in (-1, -1, 0)]
    first, again, other = (reply.choices[0].message.content for reply in replies)
    assert first == again != other


def test_settings_that_change_nothing_are_accepted(service):
    idle = {"response_format": {"type": "text"}, "tools": [], "tool_choice": "auto"}
    idle |= {"logit_bias": {}, "metadata": {"a": "b"}, "service_tier": "auto"}
    reply = service.chat(HI, max_tokens=9, temperature=2, extra_body={"top_k": 1}, **idle)
    expected = references.reply(service.chat_weights, "user:Hi;assistant:", 9)
    assert reply.choices[0].message.content == expected


def test_a_next_turn_reuses_its_cache_until_other_conversations_need_the_room(service):
    messages = [{"role": "user", "content": "Remember"}]
    first = service.chat(messages, max_tokens=5)
    messages += [first.choices[0].message, *HI]
    prompt = f"user:Remember;assistant:{messages[1].content};user:Hi;assistant:"
    warm = service.chat(messages, max_tokens=5)
    for letter in "abc":
        service.chat([{"role": "user", "content": letter * 60}], max_tokens=1)
    cold = service.chat(messages, max_tokens=5)
    assert warm.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1
    assert cold.usage.prompt_tokens_details.cached_tokens == len("user:")
    for reply in (warm, cold):
        assert reply.choices[0].message.content == references.reply(service.chat_weights, prompt, 5)


def test_a_cache_serves_only_its_own_key_and_user(service):
    def cached(key, user, text="Secret"):
        headers, messages = {"Authorization": f"Bearer {key}"}, [{"role": "user", "content": text}]
        reply = service.chat(messages, max_tokens=1, user=user, extra_headers=headers)
        return reply.usage.prompt_tokens_details.cached_tokens

    # Nor does another's equal conversation take the place of the first.
    assert [cached("a", "x"), cached("b", "x"), cached("a", "y")] == [0, 0, 0]
    assert cached("a", "x") == len("user:Secret;assistant:") - 1


def test_a_message_that_spells_a_special_token_stays_text(service):
    prompt = "system:<|endoftext|>;assistant:"
    reply = service.chat([{"role": "system", "content": "<|endoftext|>"}], max_tokens=3)
    assert reply.usage.prompt_tokens == len(prompt)
    assert reply.choices[0].message.content == references.reply(service.chat_weights, prompt, 3)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_openai_embeddings(service, options):
    answer = service.client.embeddings.create(model="any", input=["red green", ""], **options)
    expected = np.zeros((2, 12))
    expected[0, 2:6], expected[1, 2:4] = 0.5, np.sqrt(0.5)
    np.testing.assert_allclose([each.embedding for each in answer.data], expected, atol=1e-6)
    assert answer.usage.prompt_tokens == answer.usage.total_tokens == 6
    with pytest.raises(openai.BadRequestError, match="302 tokens"):
        service.client.embeddings.create(model="any", input="red " * 300, **options)


def test_a_text_to_embed_that_spells_a_special_token_stays_text(service):
    answer = service.client.embeddings.create(model="any", input=["[SEP]", "? ? ?"])
    assert answer.data[0].embedding == answer.data[1].embedding  # three words that it lacks


def test_openai_models(service):
    assert [each.id for each in service.client.models.list()] == ["assistant", minilm.REPO]
    assert service.client.models.retrieve(minilm.REPO).id == minilm.REPO
    with pytest.raises(openai.NotFoundError) as caught:
        service.client.models.retrieve("other")
    assert caught.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    ("content", "options", "param", "code"),
    [
        (200, {}, None, "context_length_exceeded"),
        (1, {"max_tokens": 120, "stream": True}, None, "context_length_exceeded"),
        (1 << 20, {}, None, None),
        (1, {"max_tokens": 0}, "max_tokens", None),
        (1, {"temperature": -1, "stream": True}, "temperature", None),
        (1, {"stop": [""]}, "stop", None),
        (1, {"n": 2}, "n", None),
        (1, {"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools", None),
        (1, {"extra_body": {"repetition_penalty": 0}, "stream": True}, None, None),
        (1, {"response_format": {"type": "json_object"}}, "response_format", None),
    ],
)
def test_a_bad_chat_is_a_400_in_openais_format(service, content, options, param, code):
    with pytest.raises(openai.BadRequestError) as caught:
        service.chat([{"role": "user", "content": "x" * content}], **options)
    error = caught.value
    assert (error.type, error.param, error.code) == ("invalid_request_error", param, code)


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_of_the_model_reaches_the_client(service, monkeypatch, stream):
    def fail(op):
        raise sr.NumericsError("It broke.")

    monkeypatch.setattr(service.barrier, "operator_will_begin_computation", fail)
    with pytest.raises(openai.APIError, match="It broke") as caught:
        list(service.chat(HI, stream=stream))
    assert caught.value.type == "server_error"
    assert isinstance(service.barrier.errors.get(timeout=60), sr.NumericsError)
