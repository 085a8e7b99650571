"""An address's autonomous system or country, from the databases of [geo]."""

from gateway.config.geo import FIELDS, READ_ERRORS, Geo
from policies.cache import BoundedCache

_REMEMBERED = 16_384


class GeoField:
    """`of` gives "AS64500" or "NL" for an address's text, or nothing if no database knows."""

    def __init__(self, geo: Geo, field: str) -> None:
        self.of: BoundedCache[str, str] = BoundedCache(_REMEMBERED, self._look_up)
        self._readers = [database.reader for database in geo.with_field(field)]
        self._read = FIELDS[field]

    def _look_up(self, address: str) -> str:
        for reader in self._readers:
            try:
                record = reader.get(address)
            except READ_ERRORS:  # as for an IPv6 address, in a database that has none
                continue
            if isinstance(record, dict) and (value := self._read(record)):
                return value
        return ""
