"""[admin]: the listener, and the tokens that may use it."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from gateway.config import values
from gateway.config.digests import digest, written_digest
from gateway.config.endpoints import Listen
from gateway.config.section import Conflict, Section

Role = Literal["read", "support", "admin"]
ROLES: tuple[Role, ...] = ("read", "support", "admin")  # each may do all that those before it may


def token_digest(written: str) -> bytes | None:
    """None if it is empty. Raises ValueError for a malformed hash."""
    text = written.strip()
    return (written_digest(text) or digest(text)) if text else None


def _checked(written: str) -> str:
    token_digest(written)
    return written


_Secret = Annotated[values.HeaderValue, AfterValidator(_checked)]


class Token(Section):
    token: _Secret = Field(repr=False)
    role: Role


class Admin(Section):
    listen: Listen | None = None
    token: _Secret = Field(default="", repr=False)
    tokens: dict[values.Name, Token] = Field(default_factory=dict)
    history: values.Delay = 7 * 86_400

    @property
    def all_tokens(self) -> dict[str, Token]:
        first = {"admin": Token(token=self.token, role="admin")} if self.token else {}
        return first | self.tokens

    def conflicts(self) -> Iterator[Conflict]:
        if self.token and "admin" in self.tokens:
            yield ("tokens", "admin"), "admin.token is the token of this name; choose another"
        owners: dict[bytes, str] = {}
        for name, each in self.all_tokens.items():
            if (hashed := token_digest(each.token)) and owners.setdefault(hashed, name) != name:
                fix = f'"{owners[hashed]}" has this token too; give each its own'
                yield ("tokens", name, "token"), fix
