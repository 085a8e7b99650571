"""Two requests that a real framework takes for one account share a bucket, or are refused."""

import json
import random
import socket
import threading
from collections import Counter
from typing import Annotated

import fastapi
import flask
import pytest
import uvicorn
from werkzeug.serving import make_server

ONCE_EACH = """
    server.trusted_proxies = "127.0.0.1"
    limits.form = { per = "form:user", rate = "1/day", match.path = "/form" }
    limits.query = { per = "query:user", rate = "1/day", match.path = "/query" }
    limits.json = { per = "json:/user", rate = "1/day", match.path = "/json" }
    limits.cookie = { per = "cookie:user", rate = "1/day", match.path = "/cookie" }
    limits.path = { per = "path:id", rate = "1/day", match.path = "/path/{id}" }
"""


def flask_app():
    app, request = flask.Flask(__name__), flask.request
    readers = {
        "form": lambda: request.values["user"].strip().lower(),
        "query": lambda: request.args["user"].strip().lower(),
        "json": lambda: str(request.get_json(force=True)["user"]).strip().lower(),
        "cookie": lambda: request.cookies["user"],
    }
    app.post("/<place>", endpoint="named")(lambda place: [readers[place]()])
    app.post("/path/<int:number>", endpoint="path")(lambda number: [number])
    server = make_server("127.0.0.1", 0, app, threaded=True)
    return server.port, server.serve_forever, server.shutdown


def fastapi_app():
    app = fastapi.FastAPI()
    places = {"form": fastapi.Form(), "query": fastapi.Query(), "json": fastapi.Body(embed=True)}
    for name, place in places.items():

        @app.post(f"/{name}")
        def account(user: Annotated[str, place]):
            return [user.strip().lower()]

    @app.post("/cookie")
    def session(user: Annotated[str, fastapi.Cookie()]):
        return [user]

    @app.post("/path/{number}")
    def row(number: int):
        return [number]

    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", loop="asyncio", ws="none"))

    def stop():
        server.should_exit = True

    return listener.getsockname()[1], lambda: server.run([listener]), stop


@pytest.fixture(params=[flask_app, fastapi_app])
def app_url(request):
    port, serve, stop = request.param()
    thread = threading.Thread(target=serve)
    thread.start()
    yield f"http://127.0.0.1:{port}"
    stop()
    thread.join()


class Speller:
    def __init__(self):
        self.random = random.Random(1)
        self.pick = self.random.choice

    def account(self):
        letters = self.pick(["admin", "zoë", "a b", "kim@example.com"])
        cased = "".join(self.pick([c, c, c.upper()]) for c in letters)
        return self.pick(["", "", " ", "\t"]) + cased + self.pick(["", "", " ", "\u00a0", "\n"])

    def escaped(self, text):
        plain = {byte: chr(byte) for byte in text.encode() if chr(byte).isalnum() and byte < 128}
        spellings = (
            [f"%{b:02x}", *[(plain | {32: "+"}).get(b, f"%{b:02X}")] * 3] for b in text.encode()
        )
        return "".join(map(self.pick, spellings))

    def pairs(self):
        pairs = [("user", self.account()), *self.pick([[], [], [], [("user", self.account())]])]
        pairs += self.pick([[], [("x", "user=eve")], [("User", pairs[0][1])]])
        self.random.shuffle(pairs)
        return pairs

    def encoded(self):
        return "&".join(f"{self.escaped(n)}={self.escaped(v)}" for n, v in self.pairs())

    def query(self):
        return {"target": f"/query?{self.encoded()}{self.pick(['', '', '&', '#x'])}"}

    def form(self):
        kind = "application/x-www-form-urlencoded" + self.pick(["", "; charset=UTF-8"])
        target = self.pick(["/form", "/form", "/form", f"/form?{self.encoded()}"])
        return {
            "target": target,
            "body": self.encoded().encode(),
            "headers": {"Content-Type": kind},
        }

    def multipart(self):
        body, end = b"", self.pick(["\r\n"] * 5 + ["\n"])
        for name, value in self.pairs():
            spelt = self.pick([f'name="{name}"', f"NAME={name}", f"name*=utf-8''{name}"])
            charset = self.pick(["utf-8"] * 5 + ["utf-16"])
            head = f"--b0{end}Content-Disposition: form-data; {spelt}{end}"
            head += f"Content-Type: text/plain; charset={charset}{end}{end}"
            body += head.encode() + value.encode(charset) + end.encode()
        kind = self.pick(["multipart/form-data; boundary=b0", 'Multipart/Form-Data;boundary="b0"'])
        return {"target": "/form", "body": body + b"--b0--\r\n", "headers": {"Content-Type": kind}}

    def json(self):
        names = {"user": self.pick(['"user"', '"\\u0075ser"'])}
        members = (
            f"{names.get(n, json.dumps(n))}: {json.dumps(v, ensure_ascii=self.pick([True, False]))}"
            for n, v in self.pairs()
        )
        body = f"{{{','.join(members)}}}".encode(self.pick(["utf-8", "utf-8-sig", "utf-16"]))
        return {"target": "/json", "body": body, "headers": {"Content-Type": "application/json"}}

    def cookie(self):
        value = self.pick(["abc", '"abc"', '"\\141bc"', '"\\abc"', " abc", "abc; user=x", "x"])
        return {
            "target": "/cookie",
            "headers": {"Cookie": self.pick(["", "a=1; "]) + f"user={value}"},
        }

    def path(self):
        number = self.pick(
            ["12", "012", "%312", "+12", "1_2", "12.0", "%2012", "%D9%A1%D9%A2", "5"]
        )
        return {"target": f"/path/{number}"}

    def request(self):
        kinds = self.query, self.form, self.multipart, self.json, self.cookie, self.path
        return self.pick(kinds)()


async def test_no_spelling_earns_a_fresh_allowance(start_gateway, app_url):
    gateway = await start_gateway(ONCE_EACH + f'upstreams.app.url = "{app_url}"')
    speller, served, statuses = Speller(), Counter(), Counter()
    for number in range(900):
        request = speller.request()
        # Each from its own address, so that a value which the gateway misses is a fresh allowance.
        ip = f"198.51.{number // 250}.{number % 250}"
        response = await gateway.request(method="POST", ip=ip, **request)
        statuses[response.status] += 1
        if response.status == 200:
            served[request["target"][1:5], response.json[0]] += 1
    assert [account for account, count in served.items() if count > 1] == []
    assert len(served) >= 14 and statuses[429] > 500


async def test_spaces_earn_no_fresh_allowance_and_rename_no_quota(start_gateway):
    gateway = await start_gateway("""
        limits.logins = { per = "form:user", rate = "1/day", match.path = "/rate" }
        limits.teams = { per = "form:user", quota = "1/month", match.path = "/quota" }
    """)
    users = b"a@b.example", b"a@b.+example", b"team+a", b"teama"
    for path, expected in ("/rate", [200, 429, 200, 429]), ("/quota", [200, 429, 200, 200]):
        answers = [await gateway.request(path, "POST", body=b"user=" + user) for user in users]
        assert [answer.status for answer in answers] == expected


def cookies(*values):
    return {"Cookie": "; ".join(f"sid={value}" for value in values)}


@pytest.mark.parametrize(
    "limit",
    [
        'per = "cookie:sid", rate = "2/day"',
        'per = ["cookie:sid", "host"], rate = "2/day", algorithm = "sliding_log"',
        'per = "cookie:sid", quota = "2/month", cost_from = "header:X-Cost"',
    ],
)
async def test_cookies_of_one_name_are_served_and_each_is_charged(start_gateway, store, limit):
    gateway = await start_gateway(f"""{store}
        server.usage_path = "/usage"
        limits.trial = {{ per = "cookie:sid", rate = "1/day", shadow = true }}
        limits.real = {{ {limit} }}
        upstreams.api = {{ url = "$ORIGIN", sticky = "cookie:sid" }}
    """)
    for values, status in [
        ("ab", 200),
        ("ca", 200),
        ("a", 429),
        ("ad", 429),
        ("dae", 429),
        (["", "a"], 429),
        ("b", 200),
        ("b", 429),
        ("d", 200),  # the refusals cost it nothing
        ("d", 200),
        ("stuvwxyz", 200),
        ("rstuvwxyz", 400),
    ]:
        assert await gateway.statuses(1, headers=cookies(*values)) == [status], values
    usage = await gateway.request("/usage", headers=cookies(*"mcn"))
    assert usage.json["limits"]["real"]["used"] == 1


@pytest.mark.parametrize(("shadow", "status"), [("false", 400), ("true", 200)])
async def test_the_combinations_of_several_cookies_are_bounded(start_gateway, shadow, status):
    gateway = await start_gateway(
        f'limits.a = {{ per = ["cookie:a", "cookie:b"], rate = "9/day", shadow = {shadow} }}'
    )
    assert await gateway.statuses(1, headers={"Cookie": "a=1; a=2; b=1; b=2"}) == [200]
    nine = "a=1; a=2; a=3; b=1; b=2; b=3"
    assert await gateway.statuses(1, headers={"Cookie": nine}) == [status]
