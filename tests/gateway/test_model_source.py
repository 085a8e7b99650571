"""`model` as a source and as a condition."""

import pytest
from multidict import CIMultiDict, CIMultiDictProxy

from gateway.addresses import parse_address
from gateway.config.loading import load
from gateway.http.body import Body
from gateway.http.errors import HttpError
from gateway.http.request import describe_request
from gateway.identity.caller import Caller
from gateway.rules.router import Router
from gateway.subjects import value_subject
from policies.changes.copy import Changes

FILE = """
upstreams.a.url = "http://127.0.0.1:9"
limits.each = { per = "model", rate = "9/s" }
limits.large = { per = "ip", rate = "9/s", match.model = "Large-*" }
"""
MULTIPART = "multipart/form-data; boundary=b"
FORM = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\n%b\r\n--b--\r\n'


@pytest.fixture
def subjects(tmp_path):
    (tmp_path / "g.toml").write_text(FILE)
    router = Router(load(tmp_path / "g.toml"), Changes(lambda: 0))

    def subjects(path, body, kind):
        fields = {"Content-Type": kind, "Content-Length": str(len(body))}
        headers, address = CIMultiDictProxy(CIMultiDict(fields)), parse_address("192.0.2.1")
        unread = Caller(describe_request("POST", path, "a", headers, address), address)
        assert router.route(unread).limits is None
        caller = unread.with_body(Body(body, headers))
        if (match := router.route(caller)).error:
            raise HttpError(match.error)
        return match.limits.subjects(caller)

    return subjects


@pytest.mark.parametrize(
    ("path", "body", "kind"),
    [
        ("/v1/messages", b'{"model": "LARGE-1"}', "application/json"),
        ("/api/chat?model=small", b'{"Model": "large-1"}', "application/x-www-form-urlencoded"),
        ("/v1beta/models/large-1:generateContent", b'{"model": "small"}', ""),
        ("/openai/deployments/Large%2D1/chat/completions", b'{"model": "small"}', ""),
        ("/v1/audio/transcriptions", FORM % b"large-1", MULTIPART),
    ],
)
def test_the_model_comes_from_the_path_or_else_the_body(subjects, path, body, kind):
    model, _address = subjects(path, body, kind)
    assert model == value_subject("large-1")


def test_another_model_does_not_meet_the_condition(subjects):
    assert subjects("/v1/messages", b'{"model": "small"}', "") == (value_subject("small"),)


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (b'{"model": "small", "MODEL": "large-1"}', ""),
        (b'{"model": "large-1"}\n' + FORM % b"small", MULTIPART),  # Go would read the JSON
    ],
)
def test_a_body_that_names_two_models_is_refused(subjects, body, kind):
    with pytest.raises(HttpError):
        subjects("/api/chat", body, kind)
