"""What all kinds of `per` have in common: each finds whose bucket a request is charged to."""

from collections.abc import Iterable
from itertools import islice

from gateway.addresses import parse_address
from gateway.http.batch import Item
from gateway.http.errors import ClientError
from gateway.identity.caller import Caller, Client

MAX_SUBJECTS = 8  # of one request under one limit
_TOO_MANY_SUBJECTS = (
    "a cookie or the path has too many values; clear this site's cookies, or send the path plainly"
)


class SeveralSubjects(Exception):
    """The request is charged to each of these, since the origin might take it for any."""

    def __init__(self, subjects: Iterable[str]) -> None:
        """Raises ClientError if they are too many."""
        self.subjects = list(islice(subjects, MAX_SUBJECTS + 1))
        if len(self.subjects) > MAX_SUBJECTS:
            raise ClientError(_TOO_MANY_SUBJECTS)


class Extractor:
    def subject(self, caller: Caller) -> str:
        """Whose bucket this request is charged to. Raises HttpError, or SeveralSubjects."""
        raise NotImplementedError

    def by_item(self, caller: Caller, items: list[Item]) -> list[list[str]]:
        """For each item of a batch. The rest of the request is read only once. Raises HttpError."""
        return [all_subjects(self, caller)] * len(items)

    def named(self, who: str, client: Client | None) -> list[str]:
        """Every subject that `top` would show as `who`: a value can look like an address."""
        raise NotImplementedError


def all_subjects(extractor: Extractor, caller: Caller) -> list[str]:
    try:
        return [extractor.subject(caller)]
    except SeveralSubjects as several:
        return several.subjects


def address_subjects(who: str) -> list[str]:
    address = parse_address(who.removesuffix("/64"))
    return [address.subject] if address else []
