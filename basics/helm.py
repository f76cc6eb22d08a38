"""The little of Helm that it takes to judge a values file without its chart."""

from typing import Any

from basics.objects import Obj


def over(defaults: Obj, values: Obj) -> Obj:
    """Values laid over a chart's defaults. Objects merge, anything else replaces, and a null deletes."""
    merged = dict(defaults)
    for key, value in values.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = over(merged[key], value)
        else:
            merged[key] = value
    return merged


def unquoted(value: Any) -> Any:
    """What a value becomes when a template prints it without quotes: `"2"` is then a number."""
    if not isinstance(value, str):
        return value
    if value.isascii() and value.removeprefix("-").isdigit() and len(value) < 19:
        return int(value)
    return {"true": True, "false": False}.get(value.lower(), value)
