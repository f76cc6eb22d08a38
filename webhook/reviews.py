"""The AdmissionReview envelope: reading a request within limits, and writing the answer."""

import asyncio
import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import orjson
from starlette.requests import ClientDisconnect, Request

from vendors import objects
from vendors.objects import Obj

MAX_BODY_BYTES = 7 * 2**20  # The API server stores objects of up to 3 MiB: two of them, and the envelope.
BODY_SECONDS = 30  # The API server never waits longer for a webhook.


class Refused(Exception):
    """The body is no review, so there is nobody to answer but the HTTP client."""

    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status


@dataclass(slots=True)
class Review:
    uid: str
    operation: str
    kind: str
    new: Obj
    """Empty on DELETE."""
    old: Obj
    """Empty on CREATE."""
    username: str
    dry_run: bool
    subresource: str

    @property
    def subject(self) -> Obj:
        """The object to name in a report. An update may come without its UID; the stored object has it."""
        return self.old or self.new


class Answer(NamedTuple):
    patch: Sequence[Obj] = ()
    denial: str = ""
    warnings: Sequence[str] = ()


async def read_body(request: Request) -> bytes:
    too_large = f"a review may have at most {MAX_BODY_BYTES // 2**20} MiB"
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise Refused(413, too_large)
    chunks, size = [], 0
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                size += len(chunk)
                if size > MAX_BODY_BYTES:
                    raise Refused(413, too_large)
                chunks.append(chunk)
    except (ClientDisconnect, TimeoutError):
        raise Refused(408, "the body did not arrive in full") from None
    return b"".join(chunks)


def parse(body: bytes) -> Review:
    try:
        envelope = orjson.loads(body)  # It refuses to nest deeper than 1,024.
    except orjson.JSONDecodeError as error:
        raise Refused(400, f"cannot read the body as JSON: {error}") from None
    uid = objects.dig(envelope, "request", "uid")
    if not isinstance(uid, str) or not uid:
        raise Refused(400, "the body is no AdmissionReview: it has no request.uid")
    request = envelope["request"]
    new, old = request.get("object"), request.get("oldObject")
    return Review(
        uid,
        _text(request, "operation"),
        _text(request, "kind", "kind") or _text(new or old, "kind"),
        new if isinstance(new, dict) else {},
        old if isinstance(old, dict) else {},
        _text(request, "userInfo", "username"),
        bool(request.get("dryRun")),
        _text(request, "subResource"),
    )


def render(review: Review, answer: Answer) -> bytes:
    response: Obj = {"uid": review.uid, "allowed": not answer.denial}
    if answer.denial:
        response["status"] = {"code": 403, "reason": "Forbidden", "message": answer.denial}
    elif answer.patch:
        response |= {"patchType": "JSONPatch", "patch": base64.b64encode(orjson.dumps(answer.patch)).decode()}
    if answer.warnings:
        response["warnings"] = answer.warnings
    return orjson.dumps({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})


def _text(value: object, *path: str) -> str:
    found = objects.dig(value, *path)
    return found if isinstance(found, str) else ""
