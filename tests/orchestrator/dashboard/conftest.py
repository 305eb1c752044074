from tests.support.browsing import browser, expect, page

__all__ = ["browser", "expect", "page"]
