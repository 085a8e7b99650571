"""Small .mmdb databases, with records as each publisher writes them."""

from mmdb_writer import MMDBWriter
from netaddr import IPSet

PLACES = {
    "192.0.2.0/24": (64500, "NL"),
    "198.51.100.0/24": (64501, "DE"),
    "2001:db8::/32": (64500, "BE"),
}


def maxmind_asn(asn, country):
    return {"autonomous_system_number": asn, "autonomous_system_organization": "Example"}


def maxmind_country(asn, country):
    return {"country": {"iso_code": country}, "registered_country": {"iso_code": "US"}}


def ipinfo_lite(asn, country):
    return {"asn": f"AS{asn}", "country": "A country", "country_code": country}


def write_database(path, record, places=PLACES, ip_version=6):
    writer = MMDBWriter(ip_version, ipv4_compatible=ip_version == 6)
    for network, place in places.items():
        writer.insert_network(IPSet([network]), record(*place))
    writer.to_db_file(str(path))
    return path
