"""The routes that describe the server: its model, its health and its figures."""

import time
from dataclasses import asdict

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from mlxglm.api.request import Json
from mlxglm.engine.engine import Engine
from mlxglm.engine.sequence import Sequence
from mlxglm.replies.service import ReplyService
from mlxglm.server.monitor import Monitor
from mlxglm.server.options import ServerOptions

_LOADING = "The model is loading. Requests for a reply are accepted, and wait for it."
_IDLE = "The model is unloaded to save memory. The next request for a reply loads it."


class StatusRoutes:
    def __init__(self, engine: Engine, monitor: Monitor, options: ServerOptions, service: ReplyService) -> None:
        self._engine, self._monitor, self._options, self._service = engine, monitor, options, service
        self._started = int(time.time())

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._model),
            web.get("/health", self._health),
            web.get("/stats", self._stats),
            web.get("/metrics", self._metrics),
        ]

    def health(self) -> Json:
        if (problem := self._engine.failure or self._service.refusal or self._engine.problem) is not None:
            return {"status": "unavailable", "message": str(problem)}
        if not self._engine.has_loaded:
            return {"status": "loading", "message": _LOADING}
        # From here on it is 200, so that a watchdog or a proxy does not take saving memory for a fault.
        if self._engine.is_idle:
            return {"status": "ok", "state": "idle", "message": self._engine.reload_error or _IDLE}
        return {"status": "ok"} if self._engine.is_loaded else {"status": "ok", "state": "loading", "message": _LOADING}

    async def _models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._describe_model()], "has_more": False})

    async def _model(self, request: web.Request) -> web.Response:
        return web.json_response(self._describe_model())

    def _describe_model(self) -> Json:
        name = self._options.model_name
        openai = {"id": name, "object": "model", "created": self._started, "owned_by": "mlxglm"}
        created_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._started))
        anthropic = {"type": "model", "display_name": name, "created_at": created_at}
        return {**openai, **anthropic, "context_length": self._engine.plan.context_length}

    async def _health(self, request: web.Request) -> web.Response:
        health = self.health()
        return web.json_response(health, status=200 if health["status"] == "ok" else 503)

    async def _stats(self, request: web.Request) -> web.Response:
        self._require_model()
        engine, plan = self._engine, self._engine.plan
        stats = {
            "model": self._options.model_name,
            "thinking": self._options.thinking,
            "state": "idle" if engine.is_idle else "loaded" if engine.is_loaded else "loading",
            "backend": engine.backend,
            "mtp": plan.mtp,
            "skip_below": plan.settings.skip_below,
            "plan": {
                "context_length": plan.context_length,
                "batch": plan.batch,
                "expert_slots": plan.expert_slots,
                "limit_bytes": plan.limit_bytes,
                "planned_bytes": plan.planned_bytes,
                "items": dict(plan.items),
            },
            "pool": {"bytes": engine.pool.division(), "expert_slots": engine.pool.slab.expert_slots},
            "forecast": {"first_token_seconds": engine.first_token_forecast},
            "jobs": [_describe(sequence) for sequence in engine.sequences()],
            "totals": asdict(engine.totals()),
        }
        return web.json_response(stats)

    async def _metrics(self, request: web.Request) -> web.Response:
        self._require_model()
        return web.Response(body=generate_latest(self._monitor.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    def _require_model(self) -> None:
        if not self._engine.has_loaded:
            raise web.HTTPServiceUnavailable(text=_LOADING)


def _describe(sequence: Sequence) -> Json:
    progress = sequence.progress and asdict(sequence.progress)
    return {"id": sequence.id, "state": sequence.state, "progress": progress, "stats": asdict(sequence.stats)}
