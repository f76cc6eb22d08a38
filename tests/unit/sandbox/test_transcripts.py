import pytest

from tests.support.transcripts import Step, steps

PAGE = """
```sh
not run
```
```console
$ one \\
    --more
$ two <<'YAML'
a: 1
YAML
applied
  $ a suggestion
```
"""
OUTPUT = "Rollout default-1 Waiting\n  gpu-1  Fenced 1m5s  jobs/train-4rxb4\n  0 jobs killed, 0.2 GPU-hours lost\n"


def test_commands_are_told_from_their_output():
    assert steps(PAGE) == [
        Step("one \\\n    --more\n", ""),
        Step("two <<'YAML'\na: 1\nYAML\n", "applied\n  $ a suggestion\n"),
    ]


@pytest.mark.parametrize(
    ("shown", "fits"),
    [
        ("gpu-1 Fenced 9s\n  jobs/train-fmm6c\n", True),
        ("Rollout default-1 Waiting\n...\n0 jobs killed, 0 GPU-hours lost\n", True),
        ("Rollout default-1 Waiting\n0 jobs killed,\n", False),
        ("0 jobs killed,\n...\nRollout default-1 Waiting\n", False),
        ("Rollout default-2 Waiting\n", False),
        ("Rollout default-1 Wait\n", False),
        ("1 jobs killed,\n", False),
    ],
)
def test_only_times_amounts_and_generated_names_may_differ(shown, fits):
    assert (Step("", shown).missing_from(OUTPUT) is None) == fits
