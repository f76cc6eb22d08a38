"""Write every generated file, or with --check name those that are out of date."""

import importlib
import pkgutil
import sys
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def main() -> None:
    generators = (module.name for module in pkgutil.iter_modules([str(HERE)]) if module.name != "__main__")
    stale = {
        path: content
        for generator in generators
        for path, content in importlib.import_module(f"{__package__}.{generator}").render().items()
        if not (ROOT / path).exists() or (ROOT / path).read_text() != content
    }
    if "--check" in sys.argv and stale:
        sys.exit(f"out of date: {', '.join(stale)}; run `make generate`")
    for path, content in stale.items():
        (ROOT / path).write_text(content)
        print(f"wrote {path}")


main()
