"""HAProxy with a stick table for each limit."""

from bench.proxies.job import Job, Proxy
from bench.rig import LOOPBACK, Rig, free_port


def stick_tables(rig: Rig, job: Job) -> Proxy:
    port = free_port()
    rates = f"size 1m expire {job.refill_seconds}s store http_req_rate({job.refill_seconds}s)"
    over = " || ".join(
        f"{{ sc_http_req_rate({n}) gt {burst} }}" for n, burst in enumerate(job.bursts)
    )
    config = f"""
        global
            nbthread 1
            maxconn 4096
        defaults
            mode http
            http-reuse always
            timeout connect 5s
            timeout client 1h
            timeout server 1h
        backend address
            stick-table type ip {rates}
        backend key
            stick-table type string len 40 {rates}
        backend path
            stick-table type string len 40 {rates}
        listen proxy
            bind {LOOPBACK}:{port}
            http-request track-sc0 req.hdr_ip(X-Forwarded-For) table address
            http-request track-sc1 req.hdr(X-API-Key) table key
            http-request track-sc2 req.hdr(X-API-Key) table path if {{ path_beg /api/ }}
            http-request return status 429 if {over}
            server origin {LOOPBACK}:{job.origin_port}
    """
    path = rig.write("haproxy.cfg", config.rstrip() + "\n")
    return Proxy(rig.serve(port, "haproxy", "-db", "-f", path, pinned=True))
