"""A seeded simulation of callers, gateways with `in_flight = "auto"`, and kinds of upstream."""

import heapq
import itertools
import math
import random
from collections import deque
from dataclasses import dataclass

from policies.capacity.controller import Controller
from policies.capacity.sampler import Sampler
from policies.capacity.trial import Trial

TICK = 0.1


def about(seconds):
    return lambda rng: ("/", seconds * rng.uniform(0.8, 1.2))


def exponential(seconds):
    return lambda rng: ("/", rng.expovariate(1 / seconds))


def mixed(by_path):
    """80% of 10 ms and 20% of 300 ms."""

    def work(rng):
        slow = rng.random() < 0.2
        return "/slow" if slow and by_path else "/", (0.3 if slow else 0.01) * rng.uniform(0.9, 1.1)

    return work


def streams(rng):
    return "/", rng.uniform(1, 30)


@dataclass(slots=True)
class Request:
    process: "Process"
    subject: str
    path: str
    work: float
    arrived: float
    sent: float = 0.0


class Pool:
    """Workers that take requests in order."""

    def __init__(self, workers):
        self.workers, self.busy, self.backlog = workers, 0, deque()

    def take(self, world, request):
        self.backlog.append(request)
        self.start(world)

    def start(self, world):
        while self.backlog and self.busy < self.workers:
            request = self.backlog.popleft()
            self.busy += 1
            world.after(request.work, self.finish, world, request)

    def finish(self, world, request):
        self.busy -= 1
        self.start(world)
        world.answer(request, 200)


class FailsFast(Pool):
    def take(self, world, request):
        if self.busy < self.workers:
            super().take(world, request)
        else:
            world.after(0.002, world.answer, request, 503)


class RateLimited(Pool):
    """Never slower. It answers 429 past the rate that so many workers would reach at 100 ms."""

    tokens = at = 0.0

    def take(self, world, request):
        self.tokens = min(self.workers, self.tokens + (world.now - self.at) * self.workers * 10)
        self.at = world.now
        if self.tokens >= 1:
            self.tokens -= 1
            world.after(request.work, world.answer, request, 200)
        else:
            world.after(0.002, world.answer, request, 429)


class Cores:
    """All open requests share the cores."""

    def __init__(self, workers):
        self.workers, self.running, self.progress, self.at, self.version = workers, [], 0.0, 0.0, 0
        self.speed = 1.0

    def speed_with(self, count):
        return min(1, self.workers / count)

    def take(self, world, request):
        self.catch_up(world)
        heapq.heappush(self.running, (self.progress + request.work, next(world.order), request))
        self.schedule(world)

    def catch_up(self, world):
        self.progress += (world.now - self.at) * self.speed
        self.at = world.now

    def schedule(self, world):
        self.version += 1
        if self.running:
            self.speed = self.speed_with(len(self.running))
            left = max(0, self.running[0][0] - self.progress)
            world.after(left / self.speed, self.finish, world, self.version)

    def finish(self, world, version):
        if version == self.version:
            self.catch_up(world)
            request = heapq.heappop(self.running)[2]
            self.schedule(world)
            world.answer(request, 200)


class Thrashing(Cores):
    """It does less in all, the more it is crowded."""

    def speed_with(self, count):
        return min(1, self.workers / count) ** 1.2


class Process:
    def __init__(self, index):
        self.index, self.sampler, self.waiting, self.limit = index, Sampler(), deque(), 0
        self.controller = None


class World:
    def __init__(self, upstream, rate, work=None, processes=1, max_wait=1.0, seed=0):
        self.upstream, self.rate, self.work = upstream, rate, work or about(0.1)
        self.max_wait, self.size, self.tick = max_wait, 1000, TICK
        self.rng, self.order = random.Random(seed), itertools.count()
        self.now = 1000 + self.rng.random() * 100
        self.events, self.open, self.burst, self.loops = [], 0, 1, False
        self.redis_up = True
        self.subjects = [f"caller {number}" for number in range(40)]
        self.status_for = lambda request: 0  # other than 0, the upstream answers so at once
        self.processes = [Process(index) for index in range(processes)]
        self.processes[0].controller = Controller(self.now, Trial())
        for process in self.processes:
            self.after(self.rng.random() * TICK, self.report, process)
        if rate:
            self.after(0, self.arrivals)
        self.run(0)

    def after(self, seconds, action, *arguments):
        heapq.heappush(self.events, (self.now + seconds, next(self.order), action, arguments))

    def run(self, seconds):
        """The figures cover this stretch alone."""
        self.seconds, end = seconds, self.now + seconds
        self.refused = self.errors = self.served = self.work_done = self.time_taken = 0
        self.longest_wait = self.slowest_answer = 0  # in a gateway, and at the upstream
        while self.events[0][0] < end:
            self.now, _, action, arguments = heapq.heappop(self.events)
            action(*arguments)
        self.now = end
        return self

    @property
    def share(self):
        return self.work_done / self.seconds / self.upstream.workers

    @property
    def slowdown(self):
        return self.time_taken / max(self.work_done, 1e-9)

    def callers_in_a_loop(self, count):
        self.loops = True
        for _ in range(count):
            self.arrive()

    def arrivals(self):
        for _ in range(self.burst):
            self.arrive()
        gap = self.burst / self.rate if self.burst > 1 else self.rng.expovariate(self.rate)
        self.after(gap, self.arrivals)

    def arrive(self):
        process = self.rng.choice(self.processes)
        subject = self.rng.choice(self.subjects)
        process.waiting.append(Request(process, subject, *self.work(self.rng), self.now))
        self.dispatch()
        if len(process.waiting) > self.size:
            process.waiting.pop()
            self.refuse()

    def refuse(self):
        self.refused += 1
        if self.loops:
            self.after(0.01, self.arrive)

    def has_slot(self, process):
        if not process.limit:
            return process.sampler.open < process.sampler.ceiling
        if self.redis_up:
            return self.open < process.limit
        each, odd = divmod(process.limit, len(self.processes))
        return process.sampler.open < each + (process.index < odd)

    def dispatch(self):
        while ready := [p for p in self.processes if p.waiting and self.has_slot(p)]:
            request = self.rng.choice(ready).waiting.popleft()
            if self.now - request.arrived > self.max_wait:
                self.refuse()
                continue
            request.sent = self.now
            self.longest_wait = max(self.longest_wait, self.now - request.arrived)
            request.process.sampler.sent(self.now)
            self.open += 1
            if status := self.status_for(request):
                self.after(0.002, self.answer, request, status)
            else:
                self.upstream.take(self, request)

    def answer(self, request, status):
        self.open -= 1
        sampler, sent = request.process.sampler, request.sent
        if sampler.wants(sent):
            sampler.answer(sent, request.subject, status != 200)
            if status == 200:
                sampler.time(sent, request.path, self.now - sent, sent > request.arrived)
        sampler.ended(sent)
        if status == 200:
            self.served += 1
            self.work_done += request.work
            self.time_taken += self.now - sent
            self.slowest_answer = max(self.slowest_answer, self.now - sent)
        else:
            self.errors += 1
        self.dispatch()
        if self.loops:
            self.after(0.001, self.arrive)

    def report(self, process):
        while process.waiting and self.now - process.waiting[0].arrived > self.max_wait:
            process.waiting.popleft()
            self.refuse()
        sampler, leader = process.sampler, self.processes[0] if self.redis_up else process
        if process is not leader:
            process.controller = None
        leader.controller = leader.controller or Controller(self.now, sampler.trial)
        leader.controller.add(str(process.index), sampler.report(len(process.waiting)), self.now)
        if process is leader:
            leader.controller.advance(self.now, 0 if self.redis_up else len(self.processes))
        sampler.follow(leader.controller.trial)
        self.apply(process)
        if (change := sampler.trial.next_change(self.now) - self.now) < self.tick:
            self.after(change + 1e-6, self.apply, process)
        self.after(self.tick, self.report, process)

    def apply(self, process):
        waiting = process.waiting
        longest = self.now - waiting[0].arrived if waiting else -math.inf
        pressed = longest > self.max_wait / 2 or len(waiting) > self.size / 2
        if pressed and process.sampler.may_give_way:
            process.sampler.give_way()
        process.limit = process.sampler.limit(self.now)
        self.dispatch()
