"""What the server holds and how it is doing: /model, the probes and /metrics."""

from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from models import limits as model_limits
from models.head import Head
from models.images import MAX_PIXELS
from models.rectifier import Rectifier
from service import limits, openapi
from service.call import CurrentCall, Reply, to_json

router = APIRouter(tags=["Status"])


@router.get("/model", openapi_extra=openapi.MODEL)
async def describe_model(call: CurrentCall) -> Response:
    """The classes, their counts, the estimated accuracy, and this server's limits."""
    engine = call.engine
    state = await engine.learner.current()
    backbone = engine.bundle.backbone
    description = {
        "version": state.version,
        "bundle": engine.bundle.id,
        **_describe(state.head),
        "backbone": backbone and backbone.spec.name,
        "device": engine.settings.device,
        "precision": engine.extractor.runtimes.usual.precision if backbone else "float32",
        "rectifier": _describe(state.rectifier),
        "store": engine.learner.store_status,
        "limits": {
            "body_bytes": engine.settings.max_body_bytes,
            "images": limits.MAX_IMAGES,
            "rows": limits.MAX_ROWS,
            "values": limits.MAX_VALUES,
            "pixels": MAX_PIXELS,
            "width": model_limits.MAX_FEATURES,
            "classes": model_limits.MAX_CLASSES,
            "label_length": model_limits.MAX_LABEL_LENGTH,
            "weight": [model_limits.MIN_WEIGHT, model_limits.MAX_WEIGHT],
        },
    }
    return Reply(to_json(description))


def _describe(model: Head | Rectifier | None) -> dict[str, Any]:
    if model is None:
        unknown = dict.fromkeys(("features", "hidden", "ridge", "accuracy", "method"))
        return {"classes": [], "counts": {}, **unknown}
    return {
        "classes": model.classes,
        "counts": model.counts,
        "features": model.features,
        "hidden": model.width,
        "ridge": model.ridge,
        "accuracy": model.accuracy,
        "method": model.settings.method,
    }


@router.get("/health/live", openapi_extra=openapi.PROBE)
@router.get("/v2/health/live", openapi_extra=openapi.PROBE)
async def live() -> Response:
    """The process answers."""
    return Reply(to_json({"status": "ok", "live": True}))


@router.get("/health/ready", openapi_extra=openapi.PROBE)
@router.get("/v2/health/ready", openapi_extra=openapi.PROBE)
async def ready(call: CurrentCall) -> Response:
    """It can predict: the port opens only after warm-up, and predicting needs no store."""
    return Reply(
        to_json({"status": "ok", "ready": True, "store": call.engine.learner.store_status})
    )


@router.get("/metrics", response_class=Response)
async def scrape_metrics(call: CurrentCall) -> Response:
    """Prometheus metrics, summed over this server's workers."""
    learner = call.engine.learner
    state = await learner.current()
    head = _describe(state.head)
    gauges = [
        ("state_version", "Version of the learned state.", state.version),
        ("classes", "Classes that the head knows.", len(head["classes"])),
        ("accuracy", "The head's estimated accuracy.", head["accuracy"]),
        ("rectifier_accuracy", "The rectifier's estimated accuracy.", state.rectifier.accuracy),
        ("store_up", "1 while the store takes writes.", learner.store_status == "ok"),
    ]
    return Reply(call.engine.metrics.render(gauges), 200, CONTENT_TYPE_PLAIN_0_0_4.encode())
