"""docs/rules.md, from the catalogue."""

from collections.abc import Iterable

from policy.admission.rules import catalogue
from vendors import RULEBOOKS, VENDORS
from vendors.rules import Rule

_INTRODUCTION = """\
# Rules

<!-- Generated from the rules' code by `make generate`. -->

The webhook, the background [audit](admission.md#the-audit) and [`gpuguard check`](commands.md#check) share these
rules. `gpuguard rules NAME` explains one in the terminal. They follow from the operators' source code; none was tried
on a real GPU.

## Actions

| Action | The write | Reported by |
|---|---|---|
| `deny` | Is refused, with every violation listed | The error, a `PolicyViolation` Event, metrics |
| `warn` | Passes | A warning, the Event, metrics |
| `audit` | Passes | The Event, metrics |
| `off` | Passes | Nothing |

Change an action in gpuguard's Helm values. With `mode: audit`, every denial becomes a warning.

```yaml
rules:
  nvidia-eviction-loses-data: deny
  amd-reboot-skipped: "off"
```

To accept a risk for one object, name the rules in its annotation. Remove it once the change is done.

```sh
kubectl annotate clusterpolicy/cluster-policy gpuguard.io/allow=nvidia-precompiled-switched
```

## What always passes

A write is denied only for a violation that it introduces, or whose offending value it changes.

| Write | Outcome |
|---|---|
| An unrelated edit to a violating object, a partial repair, or the removal of a finalizer | Passes with a warning |
| Any write to an object that is being deleted | Passes |
| `gpuguard rollout undo`, or an AMD version that goes back to one that some node still runs | Passes with a warning |
| Replacing or reconfiguring a driver that runs on no node | Passes |
| An object of a shape or version that gpuguard does not know | Passes with a warning |

Rules about a vendor's upgrade policy apply only while that vendor's upgrader is on. Rules marked † judge a change, so
the audit cannot see what slipped past them, and `gpuguard check` needs `--old`.
"""


def render() -> dict[str, str]:
    sections = [_section(vendor.title, RULEBOOKS[name].rules) for name, vendor in VENDORS.items()]
    return {"docs/rules.md": "".join([_INTRODUCTION, *sections, _section("gpuguard", catalogue.OWN_RULES)])}


def _section(title: str, rules: Iterable[Rule]) -> str:
    header = f"\n## {title}\n\n| Rule | Default | Kinds | Finds | Consequence | Fix |\n|---|---|---|---|---|---|\n"
    return header + "".join(map(_row, rules))


def _row(rule: Rule) -> str:
    name = f"`{rule.name}`{' †' if rule.on_change else ''}"
    kinds = ", ".join(kind.kind for kind in rule.kinds)
    cells = [name, rule.action, kinds, rule.finds, _sentence(rule.consequence), _sentence(rule.fix)]
    return f"| {' | '.join(cells)} |\n"


def _sentence(text: str) -> str:
    """With a capital, unless it starts with a field's name."""
    return text[0].upper() + text[1:] if text.split()[0].islower() else text
