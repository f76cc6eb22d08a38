import asyncio
import inspect
import time

from kube import errors


async def eventually(check, timeout=60, interval=0.05):
    """Call `check`, sync or async, until it holds, and return what it returned.

    A lambda holds when its result is true. A function holds unless it fails an assertion or returns
    something false; one with no `return` only has to get through. A missing key or object means "not yet".
    """
    deadline = time.monotonic() + timeout
    while True:
        cause = None
        try:
            result = check()
            if inspect.isawaitable(result):
                result = await result
            if result or (result is None and _only_asserts(check)):
                return result
            last = f"it returned {result!r}"
        except (AssertionError, LookupError, errors.NotFound) as error:
            cause, last = error, f"{type(error).__name__}: {error}"
        if time.monotonic() > deadline:
            raise AssertionError(f"not within {timeout} s: {_source(check)}\nAt the last try, {last}") from cause
        await asyncio.sleep(interval)
        interval = min(interval * 1.2, max(interval, 0.25))


def _only_asserts(check):
    source = _source(check)
    return "lambda" not in getattr(check, "__name__", "lambda") and "return " not in source


def _source(check):
    try:
        return inspect.getsource(check).strip()
    except (OSError, TypeError):
        return repr(check)
