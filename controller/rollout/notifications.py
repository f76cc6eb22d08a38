"""Posts news of a rollout to a Slack-compatible webhook, without ever delaying the rollout."""

import asyncio
import html
import logging
from collections import defaultdict

import httpx
from prometheus_client import Counter

from gpuguard.api.record import Phase, Rollout
from gpuguard.api.spec import Notifications
from gpuguard.basics import words
from gpuguard.controller.cluster.context import Context
from gpuguard.kube import errors, secrets
from gpuguard.kube.access import trust
from gpuguard.rollout.lifecycle import phases

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10
PAUSES = (0, 2, 10)
MAX_UNSENT = 100

SENT = Counter("gpuguard_notifications_total", "Notifications, by outcome: delivered or failed.", ["outcome"])
_DELIVERED, _FAILED = (SENT.labels(outcome) for outcome in ("delivered", "failed"))

# The URL is a secret. At debug level httpcore would log its host, and headers that can repeat the rest.
logging.getLogger("httpcore").setLevel(logging.WARNING)


def news(before: Rollout, after: Rollout) -> str | None:
    spec, old, new = after.spec, before.status, after.status
    versions = " to ".join(dict.fromkeys(filter(None, (spec.from_version, spec.to_version))))
    what = "reboot" if spec.type == "Reboot" else f"driver {versions}" if spec.to_version else "device manager"
    what = f"toolkit {versions}" if spec.type == "Toolkit" else what
    title = f"GPURollout {after.name} ({what})"
    if new.phase.is_final and not old.phase.is_final:
        return f"{title} finished as {new.phase}: {new.message}"
    if new.halt and not old.halt:
        return f"{title} halted at {new.progress}: {new.message}"
    lines = []
    if new.phase == Phase.AWAITING_APPROVAL != old.phase:
        lines.append(f"{title} awaits approval: {new.message}")
    if new.started_at and not old.started_at:
        lines.append(f"{title} started on {words.counted(new.total, 'node')}")
    if phases.deadline_risk(after) and not phases.deadline_risk(before):
        lines.append(f"{title} may miss its deadline: {phases.deadline_risk(after)}")
    return "\n".join(lines) or None


class Notifier:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._unsent: set[asyncio.Task[None]] = set()
        self._in_order: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # By Secret, and so by receiver.

    def post(self, target: Notifications, rollout: Rollout, text: str) -> None:
        if len(self._unsent) < MAX_UNSENT:
            task = asyncio.create_task(self._deliver(target, rollout, text))
            self._unsent.add(task)
            task.add_done_callback(self._unsent.discard)
        else:
            self._give_up(target, rollout, f"{MAX_UNSENT} earlier notifications are still unsent")

    async def _deliver(self, target: Notifications, rollout: Rollout, text: str) -> None:
        async with self._in_order[target.secret]:
            for pause in PAUSES:
                await asyncio.sleep(pause)
                if (problem := await self._send(target, text)) is None:
                    _DELIVERED.inc()
                    return
        self._give_up(target, rollout, problem)

    def _give_up(self, target: Notifications, rollout: Rollout, problem: str | None) -> None:
        _FAILED.inc()
        note = f"{problem}. Check the Secret: kubectl get secret -n {self._context.namespace} {target.secret}"
        log.warning("a notification failed: %s", note)
        self._context.events.emit(rollout.obj, "NotificationFailed", note, warning=True)

    async def _send(self, target: Notifications, text: str) -> str | None:
        try:
            secret = await secrets.read_text(self._context.client, self._context.namespace, target.secret)
            if "url" not in secret:
                return "the Secret has no key `url`"
            message = {"text": html.escape(text, quote=False)}  # Slack reads <...> as a link or a mention.
            tls = trust.as_go_does(await asyncio.to_thread(httpx.create_ssl_context))  # It loads the system's CAs.
            async with (
                httpx.AsyncClient(verify=tls, timeout=None) as http,
                asyncio.timeout(TIMEOUT_SECONDS),
                http.stream("POST", secret["url"], json=message) as response,
            ):
                return None if response.is_success else f"the receiver answered {response.status_code}"
        except errors.KubeError as error:
            return str(error)
        except Exception as error:  # A mistyped URL raises errors of many kinds.
            return f"the receiver gave no answer ({type(error).__name__})"  # The message could hold the URL.
