"""The LLM recipe under a team of agents, checked against the provider's own bill."""

import asyncio
import contextlib
import random
import signal
from collections import Counter

import pytest

from tests.end_to_end.test_backup import RUN
from tests.end_to_end.test_llm import KEYS, RECIPE, openai_client
from tests.support.billing_provider import WORD, BillingProvider, Script
from tests.support.waiting import until

AGENTS = 8
RATE = 200_000  # the recipe's, for each model
INSTRUCTIONS = {"role": "user", "content": "Follow the style guide. " * 10_000}  # 61,500 tokens
CLAUDE = "claude = { input = 3, cached_input = 0.3, cache_write = 3.75, output = 15 }"
FATES = ["cancelled"] * 4 + ["cut", "error"] + ["done"] * 14
CHANGES = {
    '"/v1/embeddings",': '"/v1/embeddings", "/v1/messages",',
    "[prices]\n": f"[prices]\n{CLAUDE}\n",
    '"2000000/min"': '"20000000/min"',  # since the trace runs many times as fast as agents do
}


class Team:
    """Agents that share their instructions. Each sends its whole history with every call."""

    def __init__(self, provider, sdks):
        self._provider = provider
        self._sdks = sdks
        self._random = random.Random(1)
        self._histories = [[INSTRUCTIONS] for _ in range(AGENTS)]
        self._fates = []

    async def connect(self, url):
        import anthropic

        self._openai = await self._sdks.enter_async_context(openai_client(url))
        self._anthropic = await self._sdks.enter_async_context(
            anthropic.AsyncAnthropic(base_url=url, api_key="k", max_retries=0)
        )

    async def work(self, rounds=1, agents=AGENTS, fate=None):
        for _ in range(rounds):
            await asyncio.gather(*[self._call(at, *self._next(at, fate)) for at in range(agents)])

    def _next(self, agent, fate):
        pick, scripts = self._random.randint, self._provider.scripts
        if not fate:
            self._fates = self._fates or self._random.sample(FATES, len(FATES))
            fate = self._fates.pop()
        name, turn = f"call-{len(scripts)}", pick(2, 20)
        # Some are cancelled just before their usage comes, and the others long before.
        more = self._random.choice([2, 300, 300]) if fate == "cancelled" else pick(1, 40)
        scripts[name] = Script("done" if fate == "killed" else fate, turn + more, turn)
        self._histories[agent].append({"role": "user", "content": f"{name} " * pick(50, 400)})
        return name, fate

    def _create(self, agent, name):
        history, common = self._histories[agent], {"extra_headers": {"User-Agent": name}}
        common |= {"model": "claude" if agent % 2 else "gpt-4o", "stream": True}
        if agent % 2:
            return self._anthropic.messages.create(messages=history, max_tokens=64_000, **common)
        if agent % 4:
            return self._openai.responses.create(input=history, max_output_tokens=64_000, **common)
        return self._openai.chat.completions.create(messages=history, max_tokens=64_000, **common)

    async def _call(self, agent, name, fate):
        """The SDKs do not retry, so any refusal is raised from here."""
        script, words = self._provider.scripts[name], 0
        failure = pytest.raises(Exception, match=r"(?i)incomplete|connection|busy")
        async with await self._create(agent, name) as stream:
            with contextlib.nullcontext() if fate in ("done", "cancelled") else failure:
                async for event in stream:
                    words += event.to_json().count(f'"{WORD}"')
                    if fate == "cancelled" and words == script.turn:
                        break
        assert words == (script.words if fate == "done" else script.turn), name
        self._histories[agent].append({"role": "assistant", "content": WORD * words})

    @contextlib.asynccontextmanager
    async def midway(self, fate=None, count=AGENTS):
        """So many of the agents' calls are open at the provider at once, and then go on."""
        await until(lambda: not self._provider.open)
        with self._provider.pausing():
            calls = asyncio.create_task(self.work(fate=fate))
            await until(lambda: self._provider.paused >= count or calls.done())
            if not calls.done():
                yield
        await calls


async def exported(gateway):
    """In millionths of a dollar, as the log and the bill are."""
    (row,) = (await gateway.admin("/api/usage", token="sesame")).json["usage"]
    return round(row["used"] * 10**6)


async def breakdown_matches_the_log(gateway):
    rows = (await gateway.admin("/api/usage?by=day,model", token="sesame")).json["usage"]
    costs = Counter()
    for each in logged(gateway).values():
        costs[each["model"]] += each["costs"]["budget"]
    return {row["model"]: round(row["used"] * 10**6) for row in rows} == costs


def logged(gateway):
    return {each["user_agent"]: each for each in gateway.events("request")}


def log_total(gateway):
    return sum(each["costs"]["budget"] for each in logged(gateway).values())


def bill_total(provider):
    return sum(each.cost for each in provider.bill.values())


async def settled(gateway, provider, unlogged=0):
    await until(lambda: len(logged(gateway)) + unlogged == len(provider.scripts))
    await until(lambda: not provider.open)


@pytest.mark.parametrize("on_redis", [False, True], ids=["memory", "redis"])
async def test_agents_are_never_refused_and_pay_the_providers_bill(
    start_gateway, start_redis, origin, on_redis
):
    origin.answer = provider = BillingProvider()
    redis, toml = on_redis and start_redis(), RECIPE
    for old, new in CHANGES.items():
        assert old in toml
        toml = toml.replace(old, new)
    toml += f'[store]\nurl = "{redis.url}"\ntimeout = "5s"\n' if redis else ""
    env = KEYS | {"GATEWAY_UPSTREAM": origin.url, "GATEWAY_ADMIN_TOKEN": "sesame"}
    gateway = await start_gateway(toml + "[log]\naccess = true\n", env=env)

    async with contextlib.AsyncExitStack() as sdks:
        team = Team(provider, sdks)
        await team.connect(gateway.url)
        # One call to each model fills its cache. Nothing shows that the next calls will read it,
        # so some of them have to wait for the others.
        await team.work(agents=2, fate="done")
        async with team.midway("done", AGENTS // 2):
            pass
        await settled(gateway, provider)
        assert await exported(gateway) == bill_total(provider)

        await team.work(3)
        async with team.midway():
            assert (await gateway.reload("$500/month", "$600/month"))["event"] == "reloaded"
        await team.work(3)

        async with team.midway():
            stopping = asyncio.create_task(gateway.stop())
            await until(lambda: gateway.events("draining"))
        assert await stopping == 0
        await team.connect((await gateway.start(*RUN)).url)
        async with team.midway():  # a new process knows nothing of the provider's cache
            pass
        await team.work(3)

        await settled(gateway, provider)
        await until(lambda: breakdown_matches_the_log(gateway))
        async with team.midway("killed"):
            assert await exported(gateway) == log_total(gateway)
            await gateway.stop(signal.SIGKILL)
        if redis:  # in place of a wait until the leases run out
            ends = "gateway:{gateway}:v2:reservations"
            redis.call("ZUNIONSTORE", ends, 1, ends, "WEIGHTS", 0)
        await team.connect((await gateway.start(*RUN)).url)
        await team.work(3)
        await settled(gateway, provider, unlogged=AGENTS)

    calls, bill = logged(gateway), provider.bill
    for model in "gpt-4o", "claude":  # so it was under its rate, however fast the trace ran
        assert sum(each.uncached for each in bill.values() if each.model == model) < RATE
    reported = {name for name, each in calls.items() if not each["estimated"]}
    assert reported >= {name for name in calls if provider.scripts[name].fate == "done"}
    assert {name: calls[name]["costs"]["budget"] for name in reported} == {
        name: bill[name].cost for name in reported
    }
    estimated = calls.keys() - reported
    assert {provider.scripts[name].fate for name in estimated} == {"cancelled", "cut", "error"}

    # The killed calls have no line in the log. The export has their prompts.
    async def beyond_the_log():
        return await exported(gateway) - log_total(gateway)

    prompts = await until(beyond_the_log)
    killed = sum(bill[name].cost for name in bill.keys() - calls.keys())
    assert prompts == pytest.approx(killed, rel=0.25)
    assert log_total(gateway) + prompts == pytest.approx(bill_total(provider), rel=0.05)
    assert not gateway.events("cost_missing")
