"""What tests of every area share."""

from tests.support.waiting import eventually

__all__ = ["eventually"]
