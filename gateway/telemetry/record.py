"""What is recorded of a request. The limiter's Decision is one."""

from typing import Protocol

from gateway.addresses import Address
from gateway.http.request import RequestInfo
from gateway.identity.caller import Client
from policies.model import Rule, Verdict


class Record(Protocol):
    request: RequestInfo
    address: Address
    client: Client | None
    tier: str
    request_id: str
    verdict: Verdict
    refused_by: Rule | None
    costs_missing: tuple[str, ...]
    costs_settled: tuple[tuple[str, int], ...]
