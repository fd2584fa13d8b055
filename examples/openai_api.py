"""OpenAI's routes for chat, embeddings and the list of models.

There is one model for each job, so a request may name any. A setting that would change the answer
and is not supported is refused.
"""

import asyncio
import base64
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

import minilm
from admission import LARGEST_BODY
from assistants import Assistant
from fastapi import APIRouter, Header, HTTPException
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prefixes import PrefixCache
from pydantic import BaseModel, BeforeValidator, Field, model_validator
from refusals import openai_error

import serrano_py as sr

Text = Annotated[str, Field(max_length=LARGEST_BODY)]  # with a limit, it must be valid Unicode too
Stop = Annotated[str, Field(min_length=1, max_length=256)]
ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class Body(BaseModel, extra="forbid"):
    @model_validator(mode="before")
    @classmethod
    def null_is_absent(cls, body: Any) -> Any:
        return {k: v for k, v in body.items() if v is not None} if isinstance(body, dict) else body


class Part(Body):
    type: Literal["text"]
    text: Text


class Turn(Body, extra="ignore"):
    role: Literal["system", "developer", "user", "assistant"]
    content: Text | list[Part]

    def plain(self) -> dict[str, str]:
        parts = [self.content] if isinstance(self.content, str) else [p.text for p in self.content]
        return {"role": self.role.replace("developer", "system"), "content": "\n".join(parts)}


class StreamOptions(Body, extra="ignore"):
    include_usage: bool = False


class ChatBody(Body):
    model: str = ""
    messages: list[Turn] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: Annotated[list[Stop], Field(max_length=4), ONE_OR_MANY] = []
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int | None = None
    # OpenAI has neither, but other servers of open models do.
    top_k: int = Field(0, ge=0)
    repetition_penalty: float = 1.0
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str = ""
    # Clients send these unasked, with values that change nothing.
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    service_tier: str = ""
    metadata: dict[str, str] = {}
    response_format: dict[Literal["type"], Literal["text"]] = {}
    modalities: list[Literal["text"]] = []
    tools: list[Any] = Field([], max_length=0)
    tool_choice: Literal["none", "auto"] = "none"
    parallel_tool_calls: bool = True
    logit_bias: dict[str, Any] = Field({}, max_length=0)
    n: Literal[1] = 1
    store: Literal[False] = False
    logprobs: Literal[False] = False
    presence_penalty: float = Field(0, ge=0, le=0)
    frequency_penalty: float = Field(0, ge=0, le=0)


class EmbeddingBody(Body):
    model: str = ""
    input: Annotated[list[Text], Field(min_length=1, max_length=2048), ONE_OR_MANY]
    encoding_format: Literal["float", "base64"] = "float"
    user: str = ""


class Reply:
    """The assistant's next message, whole or as a stream. Bad settings are refused at once."""

    def __init__(
        self, assistant: Assistant, cache: PrefixCache, body: ChatBody, api_key: str
    ) -> None:
        """It tokenizes the messages, so it is made off the event loop."""
        count = body.max_completion_tokens or body.max_tokens
        ids = assistant.tokenize([turn.plain() for turn in body.messages], count or 1)
        self.cache, self.client, self.prompt_tokens = cache, (api_key, body.user), len(ids)
        self.generator, _ = cache.find(ids, self.client)
        self.completion = assistant.writer.complete(
            ids,
            count,
            body.stop,
            self.generator,
            temperature=body.temperature,
            top_k=body.top_k,
            top_p=body.top_p,
            repetition_penalty=body.repetition_penalty,
            seed=body.seed and body.seed % 2**64,  # OpenAI's may be negative
        )
        identity = f"chatcmpl-{uuid.uuid4().hex}"
        self.heading = {"id": identity, "created": int(time.time()), "model": assistant.name}

    async def whole(self) -> dict[str, Any]:
        message = {"role": "assistant", "content": "".join([x async for x in self.pieces()])}
        choices = [choice(message=message, finish_reason=self.finish_reason())]
        return self.heading | {"object": "chat.completion", "choices": choices} | self.usage()

    async def events(self, include_usage: bool) -> AsyncIterator[str]:
        def chunk(*choices: dict[str, Any], **rest: Any) -> str:
            return event(self.heading | rest | {"object": "chat.completion.chunk"}, choices=choices)

        yield chunk(choice(delta={"role": "assistant", "content": ""}))
        try:
            async for piece in self.pieces():
                yield chunk(choice(delta={"content": piece}))
        except sr.SerranoError as error:  # the status has gone already
            yield event(openai_error(500, str(error)))
            return
        yield chunk(choice(delta={}, finish_reason=self.finish_reason()))
        if include_usage:
            yield chunk(**self.usage())
        yield "data: [DONE]\n\n"

    async def pieces(self) -> AsyncIterator[str]:
        async for piece in self.completion:
            yield piece
        self.cache.keep(self.generator, self.client)

    def finish_reason(self) -> str:
        return "length" if self.completion.is_cut_short else "stop"

    def usage(self) -> dict[str, Any]:
        usage = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion.count,
            "total_tokens": self.prompt_tokens + self.completion.count,
            "prompt_tokens_details": {"cached_tokens": self.generator.reused},
        }
        return {"usage": usage}


def choice(**fields: Any) -> dict[str, Any]:
    return {"index": 0, "logprobs": None, "finish_reason": None} | fields


def event(data: dict[str, Any], **more: Any) -> str:
    return f"data: {json.dumps(data | more)}\n\n"


def event_stream(events: AsyncIterator[str]) -> StreamingResponse:
    headers = {"Cache-Control": "no-cache"}
    return StreamingResponse(events, headers=headers, media_type="text/event-stream")


def routes(embedder: minilm.Embedder, assistant: Assistant | None, cache_tokens: int) -> APIRouter:
    router = APIRouter(prefix="/v1")
    cache = assistant and PrefixCache(assistant.writer.model, cache_tokens)
    models = {
        name: {"id": name, "object": "model", "created": int(time.time()), "owned_by": "local"}
        for name in ([assistant.name] if assistant else []) + [minilm.REPO]
    }

    @router.get("/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": list(models.values())}

    @router.get("/models/{name:path}")
    async def get_model(name: str) -> dict[str, Any]:
        if name not in models:
            raise HTTPException(404, f"There is no model {name!r}. There are {list(models)}.")
        return models[name]

    @router.post("/chat/completions")
    async def chat(body: ChatBody, authorization: Annotated[str, Header()] = "") -> Response:
        if assistant is None:
            raise HTTPException(404, "The server has no chat model: start it with --model.")
        reply = await asyncio.to_thread(Reply, assistant, cache, body, authorization)
        if body.stream:
            return event_stream(reply.events(body.stream_options.include_usage))
        return JSONResponse(await reply.whole())

    @router.post("/embeddings")
    async def embeddings(body: EmbeddingBody) -> Response:
        rows = await asyncio.to_thread(embedder.tokenize_whole, body.input)
        vectors = (await embedder.embed(rows)).astype("<f4")
        if body.encoding_format == "base64":
            vectors = [base64.b64encode(vector.tobytes()).decode() for vector in vectors]
        else:
            vectors = vectors.tolist()
        data = [{"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(vectors)]
        usage = dict.fromkeys(["prompt_tokens", "total_tokens"], sum(map(len, rows)))
        return JSONResponse({"object": "list", "model": minilm.REPO, "data": data, "usage": usage})

    return router
