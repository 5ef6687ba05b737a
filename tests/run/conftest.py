from tests.report.conftest import campaign, say

__all__ = ["campaign", "say"]
