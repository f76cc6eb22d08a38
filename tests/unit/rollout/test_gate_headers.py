import pytest

from policy.rollout import spec


@pytest.mark.parametrize(
    ("headers", "fix"),
    [
        ({"X-Scope-OrgID": "team-a|team-b"}, None),
        ({"X-Scope-OrgID": "a\r\nCookie: b"}, "one line"),
        ({"X-Scope-OrgID": "équipe"}, "ASCII"),
        ({"X-Scope-OrgID": ""}, "one line"),
        ({"X Scope": "a"}, "a header's name"),
        ({"authorization": "Bearer swordfish"}, "tokenSecret"),
        ({"Content-Length": "0"}, "sets itself"),
    ],
)
def test_a_header_that_cannot_or_should_not_be_sent_is_refused(headers, fix):
    problems = spec.problems({"spec": {"gates": {"prometheus": "http://p", "alerts": ["A"], "headers": headers}}})
    assert [fix in problem.message for problem in problems] == ([True] if fix else [])
    assert "swordfish" not in str(problems)
