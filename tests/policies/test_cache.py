from policies.cache import BoundedCache


def test_a_cache_stays_bounded_and_keeps_the_newest():
    cache = BoundedCache(10, str.upper)
    assert cache["x" * 300] == "X" * 300 and not cache
    assert all(cache[f"a{number}"] == f"A{number}" and len(cache) <= 10 for number in range(500))
    assert "a499" in cache and "a0" not in cache


def test_an_entry_that_is_put_again_outlives_the_others():
    cache = BoundedCache(3)
    for key in "abcad":
        cache.put(key, key)
    assert list(cache) == ["c", "a", "d"]
