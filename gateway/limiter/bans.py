"""Refuses the requests of whoever is banned, and bans those whom a limit with `ban` refuses."""

from collections.abc import Iterator
from operator import attrgetter

import structlog

from gateway.addresses import Networks, span_of
from gateway.config.digests import digest
from gateway.config.schema import Settings
from gateway.http.errors import ErrorReply
from gateway.identity.authenticator import Authenticator
from gateway.identity.caller import Caller
from gateway.identity.proxies import INTERNAL_NETWORKS
from gateway.identity.tokens import looks_like_token
from gateway.rules.router import Router
from gateway.subjects import HASHED, display
from policies.changes.copy import Changes
from policies.changes.model import FOREVER
from policies.model import SECOND, Verdict
from policies.rates import format_duration

BANNED = ErrorReply(403, "banned", "you are banned; if that is a mistake, tell the service's owner")

_END = attrgetter("end")
_INTERNAL = Networks(map(span_of, INTERNAL_NETWORKS))

log = structlog.get_logger()


def hashed_key(key: str) -> str:
    """A token is hashed without its signature, which can be spelt in several ways."""
    return _hashed(key.rpartition(".")[0] if looks_like_token(key) else key)


def _hashed(text: str) -> str:
    return f"={HASHED}{digest(text)[:12].hex()}"


def is_address(subject: str) -> bool:
    """True for a range too."""
    return subject[0] not in "@="


class Bans:
    def __init__(
        self,
        settings: Settings,
        router: Router,
        authenticator: Authenticator,
        changes: Changes,
        shadows: Changes,
    ) -> None:
        self.manual = changes.manual_bans
        self._limits = settings.limits
        self._trusted = settings.server.trusted_proxies
        self._router = router
        self._authenticator = authenticator
        self._changes = changes
        self._shadows = shadows
        # A limit's bans are in force only while it has `ban` in the file.
        self.automatic = {
            name: changes.tables["ban", name]
            for name, limit in settings.limits.items()
            if limit.ban and not limit.shadow
        }

    def refusal(self, caller: Caller) -> ErrorReply | None:
        """While a key is unresolved, only manual bans: its client may turn out to be spared."""
        if not self._changes.ban_count:
            return None
        manual = self.manual
        if manual.by_subject:
            found = manual.on_address(caller.address.text, caller.address.number)
            if caller.client and (ban := manual.by_subject.get(caller.client.subject)):
                found.append(ban)
            if manual.key_ids and caller.client and caller.credential:
                subject = caller.credential.key_subject
                found += [manual.by_subject[subject]] if subject in manual.key_ids else []
            if manual.keys:
                # A token may also be banned by the hash of all of it, as the file would list it.
                keys = self._authenticator.keys(caller.request)
                subjects = [each for key in keys for each in (hashed_key(key), _hashed(key))]
                found += (manual.by_subject[each] for each in manual.keys.intersection(subjects))
            if found and (last := max(found, key=_END)).end > (now := self._changes.now()):
                wait = 0 if last.end == FOREVER else last.end - now
                return BANNED._replace(
                    retry_after=wait, banned=last.subject if caller.client else ""
                )
        for name, table in self.automatic.items():
            if table and self._router.extractors[name].subject(caller) in table:
                return None if caller.unresolved else self._reply(caller)
        return None

    def on_refusal(self, caller: Caller, verdict: Verdict) -> ErrorReply | None:
        """Call it if any limit has refused, a shadow one too. The result replaces the usual 429."""
        for (rule, _), subject, wait in zip(
            verdict.plan.charges, verdict.subjects, verdict.waits, strict=True
        ):
            if wait and self._limits[rule.limit].ban and not self._may_be_balancer(caller, subject):
                self._ban(rule.limit, subject, wait)
        return None if verdict.allowed else self._reply(caller, max(verdict.waits))

    def _ban(self, name: str, subject: str, wait: int) -> None:
        limit = self._limits[name]
        changes = self._shadows if limit.shadow else self._changes
        lengths = [round(seconds * SECOND) for seconds in limit.ban]
        if ban := changes.ban(name, subject, lengths, wait, f"refused by the limit {name}"):
            log.warning(
                "would_ban" if limit.shadow else "banned",
                who=display(subject),
                limit=name,
                length=format_duration(ban.end - ban.start),
                in_a_row=ban.amount,
                reason=ban.reason,
            )

    def _may_be_balancer(self, caller: Caller, subject: str) -> bool:
        address = caller.address
        is_peer = address.number == caller.request.peer.number
        return is_address(subject) and (
            address in self._trusted or (is_peer and address in _INTERNAL)
        )

    def _reply(self, caller: Caller, other_wait: int = 0) -> ErrorReply | None:
        now = self._changes.now()
        waits = list(self._waits(caller, now))
        if not waits:
            return None
        wait, name = max(waits)
        wait = max(wait, other_wait)
        message = f"you are banned for going over the limit {name}; wait {-(-wait // SECOND)} s"
        subject = self._router.extractors[name].subject(caller)
        return ErrorReply(429, "banned", message, wait, name, banned=subject)

    def _waits(self, caller: Caller, now: int) -> Iterator[tuple[int, str]]:
        for name, table in self.automatic.items():
            ban = table.get(self._router.extractors[name].subject(caller))
            if not ban or ban.end <= now or self._may_be_balancer(caller, ban.subject):
                continue
            reason = self._router.why_not(caller, name)
            if reason == "match":
                yield ban.end - now, name
            elif not reason:  # at the ban's end the limit itself may refuse, and so ban again
                yield max(ban.end, ban.refused_until) - now, name
