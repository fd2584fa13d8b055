"""Serve SmolLM2's chat, MiniLM's embeddings and GPT-2's text over HTTP.

  POST /v1/chat/completions, POST /v1/embeddings and GET /v1/models are OpenAI's:
      client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="unused")

  POST /embed     {"texts": ["..."]}            gives {"embeddings": [[...]]}
  POST /generate  {"prompt": "...", "tokens": 40, "temperature": 0.8, "seed": 1}
                                                gives server-sent events, and last one named "done"
  GET  /status                                  gives the number of unfinished runs

A client that disconnects cancels its computation. Overload is a 503, and input that is bad or too
long is a 4xx whose "detail", or under /v1 whose "error", says why.

A message that spells one of the model's special tokens stays text.

A conversation's next turn reuses its KV cache, if it comes with the same API key and "user".
No key is checked, so give each client a secret one of its own. Between requests the server keeps
the caches of --cache-tokens tokens. For SmolLM2 a token takes 46 kB, so the default is 380 MB.
Their room to grow usually adds up to half of that, and at worst triples it.
"""

import argparse
import asyncio
import sys
from collections.abc import AsyncIterable, AsyncIterator
from pathlib import Path
from typing import Annotated

import assistants
import console
import generate
import minilm
import openai_api
import uvicorn
from admission import Admission
from fastapi import FastAPI
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field
from refusals import HANDLERS
from writing import Writer

import serrano_py as sr

Text = Annotated[str, Field(max_length=20_000)]


class Texts(BaseModel, extra="forbid"):
    texts: list[Text] = Field(min_length=1, max_length=64)


class Prompt(BaseModel, extra="forbid"):
    prompt: Text
    tokens: int = Field(40, ge=1)
    temperature: float = 0.0
    seed: int | None = None


def make_app(
    embedder: minilm.Embedder,
    writer: Writer,
    assistant: assistants.Assistant | None,
    max_requests: int,
    cache_tokens: int,
) -> FastAPI:
    app = FastAPI(title="serrano_py", exception_handlers=HANDLERS)
    app.add_middleware(Admission, max_requests=max_requests)
    app.include_router(openai_api.routes(embedder, assistant, cache_tokens))

    @app.post("/embed")
    async def embed(body: Texts) -> JSONResponse:
        rows = await asyncio.to_thread(embedder.tokenize_whole, body.texts)
        return JSONResponse({"embeddings": (await embedder.embed(rows)).tolist()})

    @app.post("/generate")
    async def write(body: Prompt) -> StreamingResponse:
        # Whatever can be refused is refused here, while the status has not been sent yet.
        ids = await asyncio.to_thread(writer.tokenize, body.prompt, body.tokens)
        sampling = {"temperature": body.temperature, "top_k": generate.TOP_K, "seed": body.seed}
        return openai_api.event_stream(events(writer.complete(ids, body.tokens, **sampling)))

    @app.get("/status")
    async def status() -> dict[str, int]:
        scheduler = sr.default_scheduler()
        return {"workers": scheduler.workers, "pending": scheduler.pending}

    return app


async def events(pieces: AsyncIterable[str]) -> AsyncIterator[str]:
    """Server-sent events. Their data is JSON, because a bare line break would end one."""
    async for piece in pieces:
        yield openai_api.event({"text": piece})
    yield "event: done\ndata: {}\n\n"


def load_assistant(path: Path | None) -> assistants.Assistant | None:
    """The other routes serve from their folders even where the hub is out of reach."""
    try:
        return assistants.Assistant.load(path)
    except sr.ModelError as error:
        if path is not None:
            raise
        print(f"note: there is no chat. {console.one_line(str(error))}", file=sys.stderr)
        return None


async def main(arguments: argparse.Namespace) -> None:
    if not 0 <= arguments.port < 2**16:
        raise sr.InputError(f"A port is from 0 to 65535, not {arguments.port}.")
    embedder, writer = await minilm.Embedder.load(arguments.minilm), generate.load(arguments.gpt2)
    assistant = load_assistant(arguments.model)
    await writer.warm_up()
    if assistant is not None:
        await assistant.writer.warm_up()
    app = make_app(embedder, writer, assistant, arguments.max_requests, arguments.cache_tokens)
    config = uvicorn.Config(app, arguments.host, arguments.port, timeout_graceful_shutdown=5)
    await uvicorn.Server(config).serve()


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: loopback)")
    add("--port", type=int, default=8000, help="the port to listen on (default: 8000)")
    add("--max-requests", type=console.positive, default=16, help="served at once (default: 16)")
    add("--cache-tokens", type=console.positive, default=8192, help="to keep (default: 8192)")
    add("--model", type=Path, metavar="FOLDER", help=assistants.HELP)
    add("--minilm", type=Path, metavar="FOLDER", help="a copy of MiniLM, in place of the hub")
    add("--gpt2", type=Path, metavar="FOLDER", help="a copy of GPT-2, in place of the hub")
    return parser


if __name__ == "__main__":
    console.run(main(parser().parse_args()))
