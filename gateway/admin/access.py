"""Who is calling, and whether they may. The only place that looks at a token or a role."""

import hmac
from typing import NamedTuple

from aiohttp import web

from gateway.admin.common import AdminError, Needed
from gateway.config.admin import ROLES, Admin, Role, token_digest
from gateway.config.digests import digest
from gateway.config.endpoints import Endpoint, is_loopback
from gateway.http.fields import host_name
from gateway.summed_log import SummedLog

_NO_TOKEN = (
    'this needs a token: set token = "..." under [admin] and send the gateway SIGHUP,'
    " or restart it with the variable that the file names there"
)


class Operator(NamedTuple):
    token: str | None  # its name; None on loopback while no token is set
    role: Role

    def may(self, needed: Needed) -> bool:
        return needed == "anyone" or ROLES.index(self.role) >= ROLES.index(needed)


OPERATOR = web.RequestKey("operator", Operator)


def address_of(request: web.Request) -> str:
    return request.remote or "unix"


class Access:
    def __init__(self, endpoints: list[Endpoint]) -> None:
        self._local = all(each.path or each.is_loopback for each in endpoints)
        self._rejected = SummedLog("admin_token_rejected", "address", "warning")
        self._forbidden = SummedLog("admin_role_refused", "token", "warning")

    def flush_logs(self) -> None:
        self._rejected.flush()
        self._forbidden.flush()

    def admit(self, request: web.Request, needed: Needed, settings: Admin) -> Operator:
        """Raises AdminError."""
        operator = self._identify(request, settings)
        if operator.may(needed):
            return operator
        if not operator.token:
            raise AdminError(403, "forbidden", _NO_TOKEN)
        self._forbidden.add(operator.token)
        problem = f'this needs the role "{needed}", and {operator.token} has "{operator.role}"'
        raise AdminError(403, "forbidden", problem)

    def _identify(self, request: web.Request, settings: Admin) -> Operator:
        if not (tokens := settings.all_tokens):
            # The Host matters too: a page from anywhere can have its own name resolve to loopback.
            if self._local and is_loopback(host_name(request.headers.get("Host", ""))):
                return Operator(None, "read")
            raise AdminError(403, "forbidden", _NO_TOKEN)
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer" and (given := given.strip()):
            for name, each in tokens.items():
                if hmac.compare_digest(digest(given), token_digest(each.token) or b""):
                    return Operator(name, each.role)
        if scheme:  # the dashboard asks without a token until one is typed in
            self._rejected.add(address_of(request))
        raise AdminError(401, "token_required", "send an [admin] token as a bearer token")
