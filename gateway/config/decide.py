"""The shape of [decide]."""

from typing import Literal

from gateway.config import values
from gateway.config.section import Section


class Decide(Section):
    listen: values.Listen
    proxy: Literal["nginx", "caddy", "traefik", "envoy"]
