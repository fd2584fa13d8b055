from serrano_py.core.caches import BoundedCache


def test_what_is_in_use_stays_and_the_rest_is_bounded():
    cache = BoundedCache(8)
    cache.put("used", "value")
    for key in range(100):
        cache.put(key, "other")
        assert cache.get("used") == "value"
    assert all(cache.get(key) is None for key in range(92))
