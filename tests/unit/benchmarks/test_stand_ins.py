"""Two benchmarks stand in for the API server, and would go on printing times for a controller that only fails."""

from benchmarks import cache, planning


async def test_the_planning_benchmark_takes_a_wave_out():
    *_, in_flight, _ = await planning.measure(20, planning.SHAPES["100%"])

    assert in_flight == 20


async def test_the_cache_benchmark_reaches_the_reconcilers():
    event = await cache.settled(8)

    assert await event() is not None
