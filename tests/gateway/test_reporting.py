import tracemalloc

from structlog.testing import capture_logs

from gateway.admin.quotas import rank_quotas
from gateway.summed_log import MAX_VALUES, SummedLog
from gateway.telemetry.top import Top


def test_top_finds_the_heavy_among_any_number_in_fixed_memory():
    top = Top()
    tracemalloc.start()
    for batch in range(100):
        top.count("edge", "requests", [*(f"{batch}.{n}" for n in range(3000)), *["heavy"] * 3])
        top.trim()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert top.take().tables["edge", "requests"].most_common(1) == [("heavy", 300)]
    assert held < 1 << 20
    assert not top.take().tables


def test_refusals_of_countless_subjects_are_bounded_lines_with_the_true_sum():
    log = SummedLog("refused", "subject")
    with capture_logs() as lines:
        for number in range(15_000):
            log.add(str(number % 5000))
        log.flush()
    assert len(lines) == 2 * MAX_VALUES + 1
    assert sum(line["count"] for line in lines) == 15_000


async def test_quotas_are_ranked_over_every_row_or_say_that_they_are_not():
    async def rows():
        for number in range(2500):
            used = number * 7 % 2500  # each of 0 to 2,499 once, in no order
            yield {"limit": "b", "used": used, "counted": used, "allowance": 2500, "money": True}

    ranked = await rank_quotas(rows())
    assert [row["counted"] for row in ranked["nearest"]] == [*range(2499, 2489, -1)]
    assert ranked["spenders"] == ranked["nearest"]
    assert ranked["spend"] == {"b": {"used": sum(range(2500)), "subjects": 2500}}
    assert ranked["complete"] and not (await rank_quotas(rows(), 2499))["complete"]
