"""Which buckets are a caller's own, when its request for `usage_path` cannot name them all."""

from gateway.config.sources import BODY_KINDS
from gateway.identity.caller import Caller
from gateway.rules.extractor import all_subjects
from gateway.rules.limit_set import MetLimit

MOST_SUBJECTS = 200  # under one limit, since any client may ask for them to be read

_NEVER_SENT = (*BODY_KINDS, "path")
_MAY_BE_SENT = ("header", "query")


def own_subjects(met: MetLimit, caller: Caller, known: list[str]) -> tuple[list[str], bool]:
    """Those subjects, and whether some were looked for among the client's `known` ones.

    There are none if the limit counts only by what each request says, such as a form's field.
    """
    named, per = all_subjects(met.extractor, caller), met.limit.per
    given = [
        None
        if source.kind in _NEVER_SENT
        or (source.kind in _MAY_BE_SENT and part == caller.address.subject)
        else part
        for source, part in zip(per, named[0].split("|"), strict=True)
    ]
    if None not in given or not (caller.client and met.limit.per_client):
        return [] if any(source.kind in _NEVER_SENT for source in per) else named, False
    found = [subject for subject in known if _fits(subject.split("|"), given)]
    return list(dict.fromkeys(named + found))[:MOST_SUBJECTS], True


def _fits(parts: list[str], given: list[str | None]) -> bool:
    return len(parts) == len(given) and all(
        wanted in (None, part) for part, wanted in zip(parts, given, strict=True)
    )
