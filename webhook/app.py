"""The routes. They take the raw request: a model would drop unknown fields, and cost more than the whole review."""

import logging
import time
from collections.abc import Awaitable, Callable

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse

from gpuguard.webhook import admission, reviews

log = logging.getLogger(__name__)

REVIEWS = prometheus_client.Counter(
    "gpuguard_admission_reviews_total",
    "Reviews by outcome: allowed, patched, denied, unchecked (an unknown shape) or refused (malformed or too large).",
    ["route", "kind", "outcome"],
)
DURATION = prometheus_client.Histogram(
    "gpuguard_admission_duration_seconds",
    "The time that the webhook takes to answer a review, once it has read it.",
    ["route"],
    buckets=(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5),
)

Decide = Callable[[reviews.Review], Awaitable[reviews.Answer]]


def build(decisions: admission.Admission, is_ready: Callable[[], bool] = lambda: True) -> FastAPI:
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    app = FastAPI(openapi_url=None)
    room = reviews.Room()
    app.add_route("/mutate", _route("mutate", decisions.mutate, room), methods=["POST"])
    app.add_route("/validate", _route("validate", decisions.validate, room), methods=["POST"])

    @app.get("/healthz")
    async def healthz() -> Response:
        return PlainTextResponse("ok\n")

    @app.get("/readyz")
    async def readyz() -> Response:
        return PlainTextResponse("ok\n") if is_ready() else PlainTextResponse("shutting down\n", 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(prometheus_client.generate_latest(), media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    return app


def _route(name: str, decide: Decide, room: reviews.Room) -> Callable[[Request], Awaitable[Response]]:
    duration = DURATION.labels(name)

    async def route(request: Request) -> Response:
        try:
            with room.lent(request) as make_room:
                return await respond(await reviews.read_body(request, make_room))
        except reviews.Refused as refusal:
            REVIEWS.labels(name, "other", "refused").inc()
            # Closing spares us the rest of an oversized body.
            return PlainTextResponse(f"{refusal}\n", refusal.status, {"Connection": "close"})

    async def respond(body: bytes) -> Response:
        started = time.perf_counter()
        review = reviews.parse(body)
        kind = review.kind if review.kind in admission.KINDS else "other"
        try:
            answer = await decide(review)
            content = reviews.render(review, answer)
            outcome = "denied" if answer.denial else "patched" if answer.patch else "allowed"
        except Exception as error:  # Neither a vendor's new shape nor a bug of ours may stop a write.
            content, outcome = reviews.render(review, _unchecked(review, kind, error)), "unchecked"
        REVIEWS.labels(name, kind, outcome).inc()
        duration.observe(time.perf_counter() - started)
        return Response(content, media_type="application/json")

    return route


def _unchecked(review: reviews.Review, kind: str, error: Exception) -> reviews.Answer:
    foreseen = isinstance(error, admission.UnknownShape)
    cause = str(error) if foreseen else "its shape is not one that gpuguard knows"
    details = {"kind": kind, "review": review.uid[:64]}
    log.warning("allowed a write unchecked: %s", cause, extra=details, exc_info=None if foreseen else error)
    return reviews.Answer(warnings=[f"gpuguard allowed this write unchecked: {cause}"])
