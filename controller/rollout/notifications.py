"""Posts a rollout's start, halt and finish to a Slack-compatible webhook, without ever delaying the rollout."""

import asyncio
import html
import logging

import httpx

from controller.context import Context
from controller.rollout import gates
from kube import errors
from policy.rollout.record import Rollout
from policy.rollout.spec import Notifications

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10
PAUSES = (0, 2, 10)
MAX_UNSENT = 100


def news(before: Rollout, after: Rollout) -> str | None:
    spec, old, new = after.spec, before.status, after.status
    what = "reboot" if spec.type == "Reboot" else f"driver {spec.from_version} -> {spec.to_version}"
    title = f"GPURollout {after.name} ({what if spec.to_version or spec.type == 'Reboot' else 'device manager'})"
    if new.phase.is_final and not old.phase.is_final:
        return f"{title} finished as {new.phase}: {new.message}"
    if new.halt and not old.halt:
        return f"{title} halted at {new.progress}: {new.message}"
    if new.started_at and not old.started_at:
        return f"{title} started on {new.total} nodes"
    return None


class Notifier:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._unsent: set[asyncio.Task[None]] = set()
        self._in_order = asyncio.Lock()

    def post(self, target: Notifications, rollout: Rollout, text: str) -> None:
        if len(self._unsent) < MAX_UNSENT:
            task = asyncio.create_task(self._deliver(target, rollout, text))
            self._unsent.add(task)
            task.add_done_callback(self._unsent.discard)

    async def _deliver(self, target: Notifications, rollout: Rollout, text: str) -> None:
        async with self._in_order:
            for pause in PAUSES:
                await asyncio.sleep(pause)
                if (problem := await self._send(target, text)) is None:
                    return
        note = f"{problem}. Check the Secret: kubectl get secret -n {self._context.namespace} {target.secret}"
        log.warning("a notification failed: %s", note)
        self._context.events.emit(rollout.obj, "NotificationFailed", note, warning=True)

    async def _send(self, target: Notifications, text: str) -> str | None:
        try:
            secret = await gates.read_secret(self._context.client, self._context.namespace, target.secret)
            if "url" not in secret:
                return "the Secret has no key `url`"
            async with httpx.AsyncClient(timeout=TIMEOUT_SECONDS) as http:
                # Slack reads <...> as a link or a mention.
                response = await http.post(secret["url"], json={"text": html.escape(text, quote=False)})
        except errors.KubeError as error:
            return str(error)
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            return f"the receiver gave no answer ({type(error).__name__})"  # The message could hold the URL.
        return None if response.is_success else f"the receiver answered {response.status_code}"
