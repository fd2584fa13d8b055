"""ASGI middleware that bounds the work which requests can start, and ends what nobody waits for."""

import anyio
from refusals import refusal
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LARGEST_BODY = 1 << 20


class Admission:
    """Serves `max_requests` POST requests at once, and cancels one whose client disconnects.

    A scheduler's `max_pending` counts runs, and suits a service that makes one run for a request.
    A stream makes one for each token, and must not be refused halfway, so this counts requests.
    """

    def __init__(self, app: ASGIApp, max_requests: int) -> None:
        self.app, self.room = app, max_requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self.app(scope, receive, send)
        request = Request(scope, receive)
        try:
            body = await read_body(request)  # first, so a slow upload holds no room
        except ClientDisconnect:
            return None
        if len(body) > LARGEST_BODY:
            response = refusal(request, 413, f"The body is over {LARGEST_BODY} bytes.")
        elif not self.room:
            response = refusal(request, 503, "The server is busy.", {"Retry-After": "1"})
        else:
            return await self.serve(scope, body, receive, send)
        return await response(scope, receive, send)

    async def serve(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """A server lets a handler run on when its client has gone, so this listens for that."""

        async def cancel_on_disconnect() -> None:
            await receive()  # after the body, the only message is the disconnect
            tasks.cancel_scope.cancel()

        self.room -= 1
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(cancel_on_disconnect)
                await self.app(scope, replaying(body), send)
                tasks.cancel_scope.cancel()
        finally:
            self.room += 1


async def read_body(request: Request) -> bytes:
    """The body, or enough of it to show that it is too large."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > LARGEST_BODY:
            break
    return bytes(body)


def replaying(body: bytes) -> Receive:
    messages = [{"type": "http.request", "body": body}]

    async def receive() -> Message:
        if not messages:
            await anyio.sleep_forever()
        return messages.pop()

    return receive
