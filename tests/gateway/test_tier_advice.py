"""`check` warns of a plan that only one of a client's limits knows."""

import pytest

from gateway.config.advice import warnings
from gateway.config.loading import load

START = """
upstreams.api.url = "http://127.0.0.1:9"
clients.acme = { keys = "k", tier = "gold" }
limits.monthly = { per = "client", quota = "9/month", tiers.gold = "99/month" }
"""


@pytest.mark.parametrize(
    ("other", "warns"),
    [
        ('per = "key", tiers.pro = "9/s"', True),
        ('per = "client", tiers.pro = "9/s", unless.tier = "anonymous"', True),
        ('per = "client", tiers = { pro = "9/s", gold = "1/s" }', False),
        ('per = "client"', False),
        ('per = "client", tiers.pro = "9/s", unless.tier = "go*"', False),
        ('per = "client", tiers.pro = "9/s", match.tier = ["pro", "default"]', False),
        ('per = "ip", tiers.pro = "unlimited"', False),
    ],
)
def test_a_tier_that_gets_the_free_numbers_elsewhere(tmp_path, other, warns):
    (path := tmp_path / "gateway.toml").write_text(
        f'{START}limits.burst = {{ rate = "1/s", {other} }}'
    )
    found = [
        each for each in warnings(load(path)) if 'only limit monthly names tier "gold"' in each
    ]
    assert len(found) == warns and all("add tiers.gold to burst" in each for each in found)
