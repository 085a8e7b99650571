"""`file:` reads lists of addresses as they are published."""

import json

import pytest

from gateway.addresses import Networks, parse_span
from gateway.config import list_files
from gateway.config.loading import load
from gateway.config.problems import ConfigError
from gateway.runtime.reload import refuse_emptied

UPSTREAM = 'upstreams.api.url = "http://127.0.0.1:9000"\n'
DENY = 'routes = [{ ip = "LIST", deny = true }, {}]'
V4, V6 = "203.0.113.0/24", "2001:db8::/32"
META = json.dumps({"hooks": [V4], "a/b": [{"x": V6}], "rented": ["192.0.2.0/24"]})


@pytest.fixture
def loaded(tmp_path):
    def load_with(text, part="", toml=DENY):
        (tmp_path / "list").write_bytes(text.encode())
        (tmp_path / "gateway.toml").write_text(UPSTREAM + toml.replace("LIST", f"file:list{part}"))
        return load(tmp_path / "gateway.toml")

    return load_with


def networks(*ranges):
    return Networks(map(parse_span, ranges))


PUBLISHED = {
    "semicolon comments": f"; A list, 192.0.2.1\n{V4} ; SBL1 192.0.2.2\n{V6} ;192.0.2.3\n",
    "a geofeed": f"# prefix\n{V4},NL,NL-NH,'s-Hertogenbosch,1098 XH\r\n{V6},,,,\r\n",
    "a spreadsheet": f'\ufeff"IP range";"Note"\n"{V4}";"a, b"\n;\n"{V6}";12:30:45\n',
    "a count": f"{V4}\t10\n{V6} 3\n",
    "a remark": f"{V4} private network\n{V6} - seen from 192.0.2.1\n",
    "one line": f"{V4}, {V6}",
    "a netmask": f"203.0.113.0 255.255.255.0\n{V6}",
    "a netmask in a column": f"203.0.113.0;255.255.255.0;office\n{V6}",
    "a named netmask": f"203.0.113.0 netmask 255.255.255.0\n{V6}",
    "a wildcard mask": f"203.0.113.0 0.0.0.255\n{V6}",
    "spaces around the slash": "203.0.113.0 / 24\n2001:db8:: /32",
    "first and last": f"203.0.113.0-203.0.113.9\n203.0.113.10 \u2013 203.0.113.255\n{V6}",
    "invisible marks": f"203.0.\u200b113.0/24\u00a0\n{V6}",
    "lines of JSON": f'{{"cidr":"{V4}"}}\n{{"cidr":"{V6}"}}\n{{"type":"metadata","size":9}}\n',
    "nested JSON": json.dumps(
        {
            "syncToken": "1753409788780",
            "creationTime": "2025-07-24T19:16:28.780563",
            "version": "1.2.300.4",
            "scope": "private",
            "prefixes": [{"ipv4Prefix": f"\u200b{V4}", "on": True}],
            "values": [{"properties": {"addressPrefixes": [V6], "n": None}}],
        },
        indent=2,
    ),
    "JSON by range": json.dumps({V4: "office", V6: "lab"}),
}


@pytest.mark.parametrize("form", PUBLISHED)
def test_every_form_gives_the_same_ranges(loaded, form):
    assert loaded(PUBLISHED[form]).settings.routes[0].ip == networks(V4, V6)


def test_a_netmask_may_be_written_in_the_file_itself(loaded):
    config = loaded("", toml=DENY.replace("LIST", "203.0.113.0 255.255.255.0"))
    assert config.settings.routes[0].ip == networks(V4)


@pytest.mark.parametrize(
    "text, part, ranges",
    [
        (META, "#/hooks", [V4]),
        (META, "#/a~1b/0", [V6]),
        (META, "#", [V4, V6, "192.0.2.0/24"]),
        (PUBLISHED["lines of JSON"], "#/cidr", [V4, V6]),
    ],
)
def test_a_pointer_picks_a_part(loaded, text, part, ranges):
    assert loaded(text, part).settings.routes[0].ip == networks(*ranges)


@pytest.mark.parametrize(
    "text, part, cause",
    [
        (META, "#/hook", 'did you mean "hooks"'),
        (META, "#/hooks/1", "has nothing at /hooks/1"),
        (META[:-9], "", "not valid JSON, or is cut short"),
        ("[" * 100_000, "", "nested too deeply"),
        ('["203.0.113.0/2"]', "", "did you mean 203.0.113.0/24"),
        (V4, "#/hooks", "is not JSON"),
        ("<html>\n<p>Moved</p>", "", "line 1 of"),
        ("Your IP is blocked", "", "line 1 of"),
        (f"ip.example.com\n{V4}", "", "line 1 of"),
        (f"{V4}\n192.0.2.1, 192.0.2.300", "", "line 2 of"),
        ("203.0.113.0 255.0.255.0", "", "line 1 of"),
        ("203.0.113.9-203.0.113.1", "", "line 1 of"),
        ("203.0.113.0-255", "", "line 1 of"),
        ("203.0.113.0\t203.0.113.255\t24\t5", "", "write 203.0.113.0-203.0.113.255"),
    ],
    ids=lambda value: value[:20],
)
def test_a_list_that_cannot_be_read_names_the_cause(loaded, text, part, cause):
    with pytest.raises(ConfigError, match=cause):
        loaded(text, part)


def test_a_list_has_a_largest_size(loaded, monkeypatch):
    monkeypatch.setattr(list_files, "MAX_LIST_BYTES", 1 << 20)
    with pytest.raises(ConfigError, match="over 1 MiB"):
        loaded(" " * (2 << 20))


LIMIT = 'limits.a = { per = "ip", rate = "1/s", '
GRANTS = {
    "server.trusted_proxies": 'server.trusted_proxies = ["private", "LIST"]',
    "routes[0].ip": 'routes = [{ ip = "LIST", exempt = true }, {}]',
    "routes[0].unless.ip": 'routes = [{ deny = true, unless.ip = "LIST" }, {}]',
    "limits.a.unless.ip": LIMIT + 'unless.ip = "LIST" }',
    "upstreams.api.queue.priority[1].ip": (
        'upstreams.api.queue = { in_flight = 1, priority = ["pro", { ip = "LIST" }] }'
    ),
}


@pytest.mark.parametrize("key", GRANTS)
def test_json_that_grants_something_needs_a_pointer(loaded, key):
    with pytest.raises(ConfigError) as error:
        loaded(META, toml=GRANTS[key])
    assert f": {key} = " in str(error.value) and "anyone can rent" in str(error.value)
    loaded(META, "#/hooks", GRANTS[key])
    loaded(V4, "", GRANTS[key])


def test_json_that_restricts_needs_none(loaded):
    config = loaded(META, toml=LIMIT + 'match.ip = "LIST" }')
    assert config.settings.limits["a"].match[0].ip == networks(V4, V6, "192.0.2.0/24")


@pytest.mark.parametrize(
    "before, after, part",
    [
        (V4, "", ""),
        (V4, "\n \n", ""),
        (META, '{"note": "# moved; see the docs"}', ""),
        (META, META.replace(V4, ""), "#/hooks"),
        (META, "", "#/hooks"),
    ],
)
def test_a_reload_refuses_a_list_that_has_lost_its_ranges(loaded, before, after, part):
    running = loaded(before, part)
    with pytest.raises(ConfigError, match="has lost all its ranges"):
        refuse_emptied(running, loaded(after, part))
    refuse_emptied(running, loaded("# none today", part))
    refuse_emptied(running, loaded("; none today", part))
    refuse_emptied(loaded(after, part), loaded(after, part))


def test_a_reload_refuses_a_first_deny_route_that_would_leave_nothing_served(loaded):
    def routes(*entries):
        return loaded(V4, toml=f"routes = [{', '.join(entries)}]")

    block = '{ ip = "LIST", deny = true }'
    with pytest.raises(ConfigError, match="no request would pass"):
        refuse_emptied(routes("{}"), routes(block))
    refuse_emptied(routes("{}"), routes(block, "{}"))
    refuse_emptied(routes("{}"), routes(block, "{ deny = true }"))
