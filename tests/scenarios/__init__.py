import pytest

pytest.register_assert_rewrite("scenarios.pair", "scenarios.pool", "support.answers")
