"""The routes on the HTTP port."""

from quart import Response
from quart_trio import QuartTrio

from ...models.checkpoint.folder import Json
from ..serving.registry import Registry
from ..settings import Settings
from ..web.app import json_response, new_app
from .inference import add_inference_routes
from .openai_replies import error_body


class _Routes:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    async def health(self) -> Response:
        if trouble := self._registry.trouble:
            return json_response({"status": "unavailable", "reason": trouble}, 503)
        return json_response({"status": "ok"})

    async def models(self) -> Response:
        cards = [self._card(name) for name in self._registry.names]
        return json_response({"object": "list", "data": cards})

    async def model(self, name: str) -> Response:
        return json_response(self._card(self._registry.resolve(name)))

    def _card(self, name: str) -> Json:
        loaded = self._registry.loaded.get(name)
        return {
            "id": name,
            "object": "model",
            "created": self._registry.created,
            "owned_by": "treadle",
            "max_model_len": loaded and loaded.ready.context_limit,
        }


def api_app(registry: Registry, settings: Settings) -> QuartTrio:
    app, routes = new_app(error_body), _Routes(registry)
    app.get("/health")(routes.health)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/<any_text:name>")(routes.model)
    add_inference_routes(app, registry, settings)
    return app
