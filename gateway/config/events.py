"""The shape of [events]."""

from pydantic import Field

from gateway.config import values
from gateway.config.section import Section


class Events(Section):
    url: values.WebUrl
    secret: str | None = Field(default=None, repr=False)
