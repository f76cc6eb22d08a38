"""docs/rules.md, from the catalogue."""

from collections.abc import Iterable

from gpuguard.admission.rules import catalogue
from gpuguard.vendors import RULEBOOKS, VENDORS
from gpuguard.vendors.rules import Rule

_INTRODUCTION = """\
# Rules

<!-- Generated from the rules' code by `make generate`. -->

Each rule describes a setting, or a change, that is known to do harm. The webhook, the controller's
[scan](admission.md#the-scan) and [`gpuguard check`](commands.md#check) all apply the same rules. A denial tells you the
fix, and so does `gpuguard rules NAME`. The rules were written from the operators' source code, and none was tried on a
real GPU.

## Actions

Each rule has an action, which says what happens to a write that breaks it.

| Action | The write is | It gets a `PolicyViolation` Event, and shows in the metrics |
|---|---|---|
| `deny` | Refused | Yes |
| `warn` | Allowed, with a warning to the writer | Yes |
| `audit` | Allowed, with no warning | Yes |
| `off` | Allowed | No |

In audit mode, every denial becomes a warning. To change one rule's action, set it in gpuguard's Helm values:

```yaml
rules:
  nvidia-eviction-loses-data: deny
  amd-reboot-skipped: "off"
```

To accept a risk for one object, name the rules in this annotation, with commas between them. Remove the annotation
once the change is done.

```sh
kubectl annotate clusterpolicy/cluster-policy gpuguard.io/allow=nvidia-precompiled-switched
```

## What always passes

A write is denied only if it introduces a violation, or changes the value that is at fault. So you can always edit or
repair an object that already breaks a rule.

- These writes pass with a warning: an unrelated edit, a partial repair, the removal of a finalizer, an undo, a return
  to an AMD version that some node still runs, and an object whose shape gpuguard does not know.
- These pass silently: a write to an object that is being deleted, and a change to a driver that runs on no node.

## When a rule applies

- The rules about the settings of a vendor's upgrader apply only while that upgrader is on.
- The rules marked † compare an object with its earlier form. So the scan cannot find what slipped past them, and
  `gpuguard check` applies them only with `--old`.
- The rules about deletions, and those that compare a vendor resource with your policies, need a cluster.
  [Admission](admission.md) explains them.
"""


def render() -> dict[str, str]:
    sections = [_section(vendor.title, RULEBOOKS[name].rules) for name, vendor in VENDORS.items()]
    return {"docs/rules.md": "".join([_INTRODUCTION, *sections, _section("gpuguard", catalogue.OWN_RULES)])}


def _section(title: str, rules: Iterable[Rule]) -> str:
    header = f"\n## {title}\n\n| Rule | Default | Kinds | What it finds | What would happen |\n|---|---|---|---|---|\n"
    return header + "".join(map(_row, rules))


def _row(rule: Rule) -> str:
    name = f"`{rule.name}`{' †' if rule.on_change else ''}"
    kinds = ", ".join(kind.kind for kind in rule.kinds)
    cells = [name, rule.action, kinds, rule.finds, _sentence(rule.consequence)]
    return f"| {' | '.join(cells)} |\n"


def _sentence(text: str) -> str:
    """With a capital, unless it starts with a field's name."""
    return text[0].upper() + text[1:] if text.split()[0].islower() else text
