"""Finds out whether the API server really calls the webhook. Failing open, it would never say that it does not."""

import logging
import re
from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client import REGISTRY
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpuguard.admission.rules import dry_run
from gpuguard.api import durations
from gpuguard.cluster.snapshot import Changes
from gpuguard.controller.cluster.context import Context
from gpuguard.kube import errors, resources
from gpuguard.kube.client import Client

log = logging.getLogger(__name__)

RETRY_SECONDS = 30  # So that an alert ends soon after its cause, and a webhook that starts late raises none.
_OUR_CALL_FAILED = re.compile(r'failed calling webhook "[^"]*gpuguard')  # As under failurePolicy: Fail.


class Result(NamedTuple):
    reachable: bool | None
    """None if the dry run did not get as far as admission."""
    detail: str


class _Reachable(Collector):
    """Unlike a Gauge it has no sample until there is an answer, so a replica on standby does not report 0."""

    value: bool | None = None

    def collect(self) -> Iterator[GaugeMetricFamily]:
        meaning = "1 if the API server called the webhook for the last dry run, 0 if it did not."
        yield GaugeMetricFamily("gpuguard_webhook_reachable", meaning, None if self.value is None else int(self.value))


REACHABLE = _Reachable()
REGISTRY.register(REACHABLE)


async def probe(client: Client) -> Result:
    """Needs the right to create GPURolloutPolicies, and stores nothing."""
    try:
        await client.create(resources.POLICIES, dry_run.PROBE, dry_run=True)
    except errors.Conflict:
        pass  # A policy has the probe's name, which the API server notices only after admission.
    except errors.NotFound:
        return Result(None, "the GPURolloutPolicy CRD is not installed")
    except errors.KubeError as error:
        if dry_run.ANSWER in str(error):
            return Result(True, "the API server calls the webhook")
        return Result(False if _OUR_CALL_FAILED.search(str(error)) else None, str(error))
    return Result(False, "the API server admitted a dry run without an answer from the webhook, so writes go unguarded")


class Reachability:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._logged: Result | None = None
        self._due = 0.0

    async def reconcile(self, changes: Changes) -> float | None:
        now = self._context.clock()
        if now >= self._due:
            result = await probe(self._context.client)
            REACHABLE.value, snapshot = result.reachable, self._context.snapshot
            snapshot.missed_probes = snapshot.missed_probes + 1 if result.reachable is False else 0
            # At an install the controller is often up before the webhook, so a first failure is no news yet.
            if result != self._logged and (result.reachable or self._due):
                self._logged = result
                advice = "" if result.reachable else "; run: gpuguard doctor"
                log.log(logging.INFO if result.reachable else logging.WARNING, "probe: %s%s", result.detail, advice)
            interval = durations.seconds(self._context.settings.audit.interval)
            self._due = now + (interval if result.reachable else min(interval, RETRY_SECONDS))
        return self._due - now
