"""The routes on the control socket."""

import os

import msgspec
from quart import Response
from quart_trio import QuartTrio

from .api.openai_replies import error_body
from .serving.registry import Registry
from .web.app import json_response, new_app


def control_app(registry: Registry, url: str) -> QuartTrio:
    app = new_app(error_body)

    async def status() -> Response:
        models = [
            {"id": model.name, "worker_pid": model.worker.pid}
            | msgspec.structs.asdict(model.ready)
            | msgspec.structs.asdict(model.occupancy)
            for model in registry.loaded.values()
        ]
        return json_response({"pid": os.getpid(), "url": url, "models": models})

    app.get("/status")(status)
    return app
