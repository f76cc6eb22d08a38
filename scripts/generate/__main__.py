"""Write every generated file, or with --check name those that are out of date."""

import sys
from pathlib import Path

from scripts.generate import chart, crds, dashboard, metrics, rules, values

ROOT = Path(__file__).parents[2]


def main() -> None:
    files = chart.render() | crds.render() | dashboard.render() | metrics.render() | rules.render() | values.render()
    stale = [path for path in files if not (ROOT / path).exists() or (ROOT / path).read_text() != files[path]]
    if "--check" in sys.argv and stale:
        sys.exit(f"out of date: {', '.join(stale)}; run `make generate`")
    for path in stale:
        (ROOT / path).write_text(files[path])
        print(f"wrote {path}")


main()
