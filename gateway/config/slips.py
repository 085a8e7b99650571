"""What goes wrong when a key or an address is typed or pasted, in the file or in a command."""

import re
import unicodedata
from ipaddress import IPv4Network, IPv6Network, ip_interface, ip_network

# Persian names and emoji need these two.
_JOINERS = "\u200c\u200d"
_QUOTES = "\"'`\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb"
# Around a key, as in an environment file, a header, YAML or JSON.
_WRAPPINGS = re.compile(
    rf"""[{_QUOTES}<](?P<quoted>[^{_QUOTES}]+)[{_QUOTES}>][,;]?
    | (?i:bearer)\s+(?P<bearer>.+)
    | (?:export\s+)?(?:[A-Z][A-Z0-9]*_[A-Z0-9_]+|(?i:(?:api_?)?keys?|token))\s*=\s*(?P<set>[^=].*)
    | (?:[{_QUOTES}][\w-]+[{_QUOTES}]:|[\w-]+:\s|(?i:x-[\w-]+|authorization):)\s*(?P<field>.+)
    | \[(?P<listed>.+)\]
    | (?P<separated>.+)[,;]""",
    re.VERBOSE | re.DOTALL,
)
_MOST_WRAPPINGS = 6

_OCTET = r"(?:[0-9]{1,3}|[x*]{1,3})"
_IPV4_LIKE = re.compile(
    rf"(?<![\w.@])(?<![a-z]-)([0-9]{{1,3}}(?:\.{_OCTET}){{2,3}})(/[0-9]+)?", re.I
)
_IPV6_LIKE = re.compile(r"(?<![\w:])[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*+(?:/[0-9]+)?(?!\w)", re.I)


def invisible_character(text: str, spaces: bool = False) -> str | None:
    """Describes the first one. With `spaces`, those that pass for a plain space count too."""
    kinds = ("Cf", "Zl", "Zp", "Zs") if spaces else ("Cf", "Zl", "Zp")
    for each in "" if text.isascii() else text:
        if unicodedata.category(each) in kinds and each not in f" {_JOINERS * (not spaces)}":
            name = unicodedata.name(each).lower().replace("no-break", "non-breaking")
            return f"a {name} (U+{ord(each):04X})"
    return None


def bare_key(text: str) -> str:
    """A key without what is copied along with it: quotes, a name, "Bearer", invisible marks."""
    if not text.isascii():
        text = "".join(each for each in text if unicodedata.category(each) != "Cf")
    text = text.strip()
    for _ in range(_MOST_WRAPPINGS):
        if not (wrapped := _WRAPPINGS.fullmatch(text)):
            break
        text = wrapped[wrapped.lastgroup or 0].strip()
    return text


def key_slip(text: str, has_scheme: bool) -> str | None:
    """Why no caller would send this listed key. `has_scheme` allows one such as "Token KEY"."""
    if invisible := invisible_character(text, spaces=True):
        return f"it holds {invisible}; retype it"
    if re.search(r"[,;\n]\s*\S", text):
        return 'it looks like several keys; write them as a list, such as ["k1", "k2"]'
    if re.match(r"sha-?256[-=: ]", text, re.I):
        return 'a hash is written as "sha256:" and 64 hex digits'
    if has_scheme and " " in text:
        return None
    if text[:7].lower() == "bearer ":
        return 'leave out "Bearer ", which is not part of the key'
    if bare_key(text) != text:
        return "write the key alone, with no name, quotes or comma around it"
    if " " in text:
        return 'it holds a space; several keys go in a list, such as ["k1", "k2"]'
    return None


def cut_prefix(text: str) -> str | None:
    """The fix for a range such as 203.0.113.0/2, whose prefix has probably lost a digit."""
    written = ip_interface(text)
    network = written.network
    if written.ip == network.network_address or network.prefixlen >= (8 if "." in text else 16):
        return None
    share = f"1/{2**network.prefixlen:,}" if network.prefixlen else "all"
    # The narrowest of the usual sizes whose digits begin with those that were typed.
    usual = (32, 24, 16) if network.version == 4 else (128, 64, 56, 48, 32)
    fitting = [each for bits in usual if (each := _network_at(f"{written.ip}/{bits}"))]
    typed = [each for each in fitting if str(each.prefixlen).startswith(str(network.prefixlen))]
    meant = (typed or fitting[-1:])[0]
    return (
        f"it covers {share} of IPv{network.version}; did you mean {meant}? If not, write {network}"
    )


def _network_at(text: str) -> IPv4Network | IPv6Network | None:
    try:
        return ip_network(text)
    except ValueError:
        return None


def probable_ranges(text: str) -> list[str]:
    """The addresses or ranges that seem to be meant by text that is not exactly one."""
    text = re.sub(r"[\[(]\.[\])]", ".", text)  # as reports of abuse write them
    found = [_ipv4_range(*each) for each in _IPV4_LIKE.findall(text)]
    if not found:
        found = [each for each in _IPV6_LIKE.findall(text) if _network_at(each)]
    elif len(found) == 1 and (last := re.search(r"[0-9] ?- ?([0-9]{1,3})$", text)):
        found.append(f"{found[0].rpartition('.')[0]}.{last[1]}")
    networks = [each for each in map(_network_at, found) if each]
    if len(networks) == 2 and networks[0].version == 4:
        first, second = networks
        if masked := _network_at(f"{first.network_address}/{second.network_address}"):
            networks = [masked]
        elif "-" in text:
            while second.network_address not in first:
                first = first.supernet()
            networks = [first]
    return [str(each.network_address if each.num_addresses == 1 else each) for each in networks]


def _ipv4_range(address: str, prefix: str) -> str:
    octets = [str(int(each)) for each in address.split(".") if each.isdecimal()]
    filled = ".".join([*octets, "0", "0", "0"][:4])
    return (
        filled + prefix
        if _network_at(filled + prefix) and prefix
        else f"{filled}/{8 * len(octets)}"
    )
