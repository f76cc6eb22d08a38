import pytest


def sampled(cases, quick=1):
    """Parameters of which `make test` runs the first few, and `make test-exhaustive` the rest."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [
        pytest.param(*row, marks=pytest.mark.exhaustive if index >= quick else ()) for index, row in enumerate(rows)
    ]
