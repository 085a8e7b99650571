"""What an operator does about bans."""

import re
from ipaddress import IPv6Network, ip_network

from gateway.addresses import parse_address
from gateway.config.slips import cut_prefix, probable_ranges
from gateway.control.actor import Actor
from gateway.control.change_list import BadChange, Shown, newest, shortening, show
from gateway.control.key_bans import hash_subject, written_hash
from gateway.control.names import KEY_ID, named_client, refuse_key, refuse_unlisted_key
from gateway.control.subject_usage import find_client
from gateway.limiter.bans import is_address
from gateway.limiter.limiter import Limiter
from gateway.subjects import client_subject, display, key_subject
from policies.changes.follower import Follower
from policies.changes.model import FOREVER, Change

# Taken for a client's name, a mistyped address would ban nobody.
_LIKE_AN_ADDRESS = re.compile(r"(\d+\.[\d.*-]*|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*)(/.*)?", re.I)


async def _subject(limiter: Limiter, who: str) -> str:
    """A leading "@" marks a client whose name would be read as something else."""
    if who.startswith("@") and len(who) > 1:
        return named_client(limiter, who[1:])
    if hashed := written_hash(who):
        return hash_subject(hashed)
    if not re.search(r"[/,;\s]", who) and (address := parse_address(who)):
        return address.subject
    if _LIKE_AN_ADDRESS.fullmatch(who):
        return _range(who)
    client = await find_client(limiter, who)
    if (
        not client
        and probable_ranges(who)
        and client_subject(who) not in limiter.bans.manual.by_subject
    ):
        return _range(who)
    if not client or client.name == who:
        return named_client(limiter, who)
    if not who.startswith(f"{client.name}/") or "|" in who.removeprefix(client.name):
        raise BadChange("that is a compound subject; name the client or the address in it")
    key_id = who.removeprefix(f"{client.name}/")
    refuse_key(limiter, key_id)
    if not (limiter.authenticator.tokens or KEY_ID.fullmatch(key_id)):
        raise BadChange("a key's id is 16 hex digits, as `gateway top` shows it; or use --key")
    return key_subject(client.subject, key_id)


def _range(text: str) -> str:
    try:
        network = ip_network(text, strict=False)
    except ValueError:
        raise BadChange(f"that is neither an address nor a range: {_address_fix(text)}") from None
    if isinstance(network, IPv6Network) and (mapped := network.network_address.ipv4_mapped):
        return _range(f"{mapped}/{network.prefixlen - 96}")  # which is how we name such callers
    if fix := cut_prefix(text):
        raise BadChange(f"{text} is probably mistyped: {fix}")
    if not network.prefixlen:
        raise BadChange(f"{text} would ban everyone; to block a path, give its route deny = true")
    return str(network).removesuffix("/32") if network.version == 4 else str(network)


def _address_fix(text: str) -> str:
    meant = probable_ranges(text)
    if len(meant) > 1:
        return f"give one at a time, beginning with {meant[0]}"
    fix = f"did you mean {meant[0]}?" if meant else "write one such as 203.0.113.0/24."
    return f'{fix} For a client of that name, put "@" first'


def _show(ban: Change) -> Shown:
    subject = ban.subject
    if is_address(subject):
        kind = "range" if "/" in subject else "address"
    else:
        kind = "client" if subject[0] == "@" and "/" not in subject else "key"
    return show(ban, who=display(subject), type=kind, limit=ban.limit or None)


def _bans_on(limiter: Limiter, who: str, subject: str) -> list[Change]:
    """Those in force on it, on a network that it is in, or on one of its keys."""
    bans = limiter.bans
    keys = [each for each in bans.manual.key_ids if each.startswith(f"{subject}/")]
    keys += [each for each in bans.manual.key_ids if display(each) == who] if "/" in who else []
    found = [bans.manual.by_subject.get(each) for each in (subject, *keys)]
    if is_address(subject) and (address := parse_address(who.partition("/")[0])):
        found += bans.manual.on_address(address.text, address.number)
    for name, table in bans.automatic.items():
        subjects = [subject, *limiter.router.extractors[name].named(who, None)]
        if subject[0] == "@":
            subjects += [each for each in table if each.startswith(subject + "/")]
        found += map(table.get, subjects)
    now = limiter.changes.now()
    return [ban for ban in dict.fromkeys(found) if ban and ban.end > now]


async def listing(limiter: Limiter, follower: Follower, who: str, most: int) -> Shown:
    def enforced(change: Change) -> bool:
        return change.kind == "ban" and (not change.limit or change.limit in limiter.bans.automatic)

    if not who:
        total, bans = await newest(limiter, enforced, most)
        return {"total": total, "bans": [*map(_show, bans)]}
    subject = await _subject(limiter, who)
    bans = _bans_on(limiter, who, subject)
    shown = {"total": len(bans), "bans": [*map(_show, bans[:most])]}
    own = next((each for each in bans if each.subject == subject and not each.automatic), None)
    return shown | {"own": _show(own)} if own else shown


async def ban(
    limiter: Limiter, follower: Follower, actor: Actor, who: str, length: int, reason: str
) -> tuple[Shown, str | None]:
    """A `length` of 0 is for ever. It replaces any manual ban on the subject, and may warn."""
    subject = await _subject(limiter, who)
    if subject[0] == "@":
        await refuse_unlisted_key(limiter, display(subject), marked=who[0] == "@")
    now = limiter.changes.now()
    end = now + length if length else FOREVER
    new = Change("ban", "", subject, now, end, reason)
    ((old, _),) = await follower.edit({new.id: lambda _: new})
    actor.log("banned", _show(new))
    return _show(new), shortening(old, new)


async def unban(limiter: Limiter, follower: Follower, actor: Actor, who: str) -> Shown:
    """A manual ban on a range or a key ends only when that itself is named."""
    await follower.catch_up()
    subject = await _subject(limiter, who)
    ending = [
        each
        for each in _bans_on(limiter, who, subject)
        if each.automatic or each.subject == subject or display(each.subject) == who
    ]
    for each in ending:
        # Refill a rate, or the next request would be refused and banned again. A quota stays used.
        if each.automatic and limiter.settings.limits[each.limit].rate:
            met = limiter.router.allowances(await find_client(limiter, who), [each.limit])
            if met.plan.charges:
                await limiter.store.reset(met.plan, (each.subject,))
    if ending:
        await follower.edit({each.id: lambda _: None for each in ending})
    for each in ending:
        actor.log("unbanned", _show(each))
    remaining = _bans_on(limiter, who, subject)
    return {"ended": [*map(_show, ending)], "remaining": [*map(_show, remaining)]}
