"""Serve MiniLM embeddings and GPT-2 text over HTTP.

  POST /embed     {"texts": ["..."]}            gives {"embeddings": [[...]]}
  POST /generate  {"prompt": "...", "tokens": 40, "temperature": 0.8, "seed": 1}
                                                gives server-sent events, and last one named "done"
  GET  /status                                  gives the number of unfinished runs

A client that disconnects cancels its computation. Overload is a 503, and input that is bad or too
long is a 4xx whose "detail" says why.
"""

import argparse
import asyncio
import json
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated

import console
import minilm
import uvicorn
from admission import Admission
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from generate import Writer, sampler
from pydantic import BaseModel, Field

import serrano_py as sr

Text = Annotated[str, Field(max_length=20_000)]


class Texts(BaseModel, extra="forbid"):
    texts: list[Text] = Field(min_length=1, max_length=64)


class Prompt(BaseModel, extra="forbid"):
    prompt: Text
    tokens: int = Field(40, ge=1)
    temperature: float = 0.0
    seed: int | None = None


def make_app(embedder: minilm.Embedder, writer: Writer, max_requests: int) -> FastAPI:
    app = FastAPI(title="serrano_py", exception_handlers=HANDLERS)
    app.add_middleware(Admission, max_requests=max_requests)

    @app.post("/embed")
    async def embed(body: Texts) -> JSONResponse:
        rows = await asyncio.to_thread(embedder.tokenize, body.texts)
        for index, row in enumerate(rows):
            if len(row) > minilm.WINDOW:
                raise sr.InputError(
                    f"Text {index} has {len(row)} tokens, and may have {minilm.WINDOW}."
                )
        return JSONResponse({"embeddings": (await embedder.embed(rows)).tolist()})

    @app.post("/generate")
    async def generate(body: Prompt) -> StreamingResponse:
        # Whatever can be refused is refused here, while the status has not been sent yet.
        choose = sampler(body.temperature, seed=body.seed)
        ids = await asyncio.to_thread(writer.tokenize, body.prompt, body.tokens)
        stream = events(writer.text(ids, body.tokens, choose))
        headers = {"Cache-Control": "no-cache"}
        return StreamingResponse(stream, headers=headers, media_type="text/event-stream")

    @app.get("/status")
    async def status() -> dict[str, int]:
        scheduler = sr.default_scheduler()
        return {"workers": scheduler.workers, "pending": scheduler.pending}

    return app


async def events(pieces: AsyncIterator[str]) -> AsyncIterator[str]:
    """Server-sent events. Their data is JSON, because a bare line break would end one."""
    async for piece in pieces:
        yield f"data: {json.dumps({'text': piece})}\n\n"
    yield "event: done\ndata: {}\n\n"


async def bad_input(request: Request, error: sr.InputError) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 422)


async def bad_body(request: Request, error: RequestValidationError) -> JSONResponse:
    """FastAPI's own answer repeats the input, and fails on one that JSON cannot hold (NaN)."""
    reasons = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
    return JSONResponse({"detail": console.printable("; ".join(reasons))}, 422)


HANDLERS = {sr.InputError: bad_input, RequestValidationError: bad_body}


async def main(arguments: argparse.Namespace) -> None:
    if not 0 <= arguments.port < 2**16:
        raise sr.InputError(f"A port is from 0 to 65535, not {arguments.port}.")
    embedder, writer = await minilm.Embedder.load(arguments.minilm), Writer(arguments.gpt2)
    app = make_app(embedder, writer, arguments.max_requests)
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
    add("--minilm", type=Path, metavar="FOLDER", help="a copy of MiniLM, in place of the hub")
    add("--gpt2", type=Path, metavar="FOLDER", help="a copy of GPT-2, in place of the hub")
    return parser


if __name__ == "__main__":
    console.run(main(parser().parse_args()))
