"""What a call costs when the gateway itself has to answer it."""

from tests.end_to_end.test_llm import post, used
from tests.end_to_end.test_llm_agents import BUDGETS


async def test_a_call_on_which_the_provider_hangs_up_or_is_down_costs_nothing(
    start_gateway, origin
):
    async def hang_up(request, wire):
        wire.close()

    origin.answer = hang_up
    gateway = await start_gateway(BUDGETS)
    assert (await post(gateway)).status == 502
    assert await used(gateway) == (0, 0)
    await origin.stop()
    assert (await post(gateway)).status == 502
    assert await used(gateway) == (0, 0)
