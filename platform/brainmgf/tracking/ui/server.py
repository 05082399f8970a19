"""The UI server process: MLflow's application, behind token authentication.

Settings arrive as one JSON line on stdin, which other users cannot read. The process exits when
stdin closes, so it never outlives its parent, even one that is killed.
"""

import json
import os
import secrets
import shutil
import socket
import sys
import threading

import uvicorn
from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_FORBIDDEN_MESSAGE = (
    "The token is missing or invalid. Open the full link that `brainmgf ui` printed.\n"
)


class TokenMiddleware:
    """Requires the token: as a query parameter (which sets a cookie), that cookie, or a bearer token."""

    def __init__(self, app: ASGIApp, token: str, port: int) -> None:
        self.app, self.token = app, token
        self.cookie_name = f"brainmgf-{port}"  # a browser shares cookies between ports

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        request = HTTPConnection(scope)
        has_query_token = self._is_valid_token(request.query_params.get("token", ""))
        bearer = request.headers.get("authorization", "").partition(" ")[2]
        if not (
            has_query_token
            or self._is_valid_token(bearer)
            or self._is_valid_token(request.cookies.get(self.cookie_name, ""))
        ):
            return await PlainTextResponse(_FORBIDDEN_MESSAGE, 403)(scope, receive, send)

        async def send_with_cookie(message: Message) -> None:
            if message["type"] == "http.response.start":
                cookie = f"{self.cookie_name}={self.token}; HttpOnly; SameSite=Strict; Path=/"
                MutableHeaders(scope=message).append("Set-Cookie", cookie)
            await send(message)

        return await self.app(scope, receive, send_with_cookie if has_query_token else send)

    def _is_valid_token(self, token: str) -> bool:
        return secrets.compare_digest(token.encode(errors="replace"), self.token.encode())


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_on_stdin_close, args=[settings["scratch"]], daemon=True).start()
    listener = socket.socket(fileno=settings["listener"])

    from mlflow.server import constants, handlers

    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = settings["store"]
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = "artifacts"
    handlers.initialize_backend_stores(settings["store"], settings["store"], "artifacts")

    from mlflow.server.fastapi_app import app

    protected_app = TokenMiddleware(app, settings["token"], listener.getsockname()[1])
    # The access log would contain the token.
    uvicorn.Server(uvicorn.Config(protected_app, access_log=False, ws="none")).run([listener])


def _exit_on_stdin_close(temporary_directory: str) -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    shutil.rmtree(temporary_directory, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()
