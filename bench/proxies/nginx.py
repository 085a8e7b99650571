"""nginx with its own limit_req, and with limits in Redis through Lua."""

from pathlib import Path

from redis import Redis

from bench import backends, nginx
from bench.proxies.job import Job, Proxy
from bench.rig import LOOPBACK, Rig, Server, free_port

_HERE = Path(__file__).parent


def limit_req(rig: Rig, job: Job) -> Proxy:
    subjects = {
        "address": "$binary_remote_addr",
        "key": "$http_x_api_key",
        "path": "$http_x_api_key",
    }
    # One a minute is the slowest that nginx can refill, and its burst leaves out the first request.
    zones = (f"limit_req_zone {by} zone={name}:16m rate=1r/m;" for name, by in subjects.items())
    limits = (
        f"limit_req zone={name} burst={burst - 1} nodelay;"
        for name, burst in zip(subjects, job.bursts, strict=True)
    )
    return _start(rig, job, "".join(zones), "".join(limits))


def delaying(rig: Rig, job: Job, rate: int) -> Proxy:
    """nginx's leaky bucket: all requests wait in one line of `job.burst` places."""
    zone = f"limit_req_zone $server_port zone=all:1m rate={rate}r/s;"
    return _start(rig, job, zone, f"limit_req zone=all burst={job.burst};")


def lua(rig: Rig, job: Job, calls: str) -> Proxy:
    """`calls` names the function of limits.lua that asks Redis."""
    redis = backends.redis(rig)
    with Redis(LOOPBACK, redis.port) as client:
        sha = client.script_load((_HERE / "buckets.lua").read_text())
    settings = f'{redis.port}, "{sha}", {job.burst}, {job.key_burst}, {job.refill_seconds}'
    load = f'init_by_lua_block {{ limits = loadfile("{_HERE / "limits.lua"}")({settings}) }}'
    return _start(rig, job, load, f"access_by_lua_block {{ limits.{calls}() }}", redis)


def _start(rig: Rig, job: Job, http: str, limits: str, redis: Server | None = None) -> Proxy:
    port, tls_port, tls = free_port(), None, ""
    if job.pem:
        tls_port = free_port()
        tls = f"""
            listen {LOOPBACK}:{tls_port} ssl backlog=4096;
            ssl_protocols TLSv1.2 TLSv1.3;
            ssl_certificate {job.pem};
            ssl_certificate_key {job.pem};
        """
    config = f"""
        {http}
        limit_req_status 429;
        limit_req_log_level info;  # below the log's level: a line for each refusal would slow it
        set_real_ip_from {LOOPBACK};
        real_ip_header X-Forwarded-For;
        upstream origin {{
            server {LOOPBACK}:{job.origin_port};
            keepalive 4096;
            keepalive_requests 1000000000;
        }}
        proxy_http_version 1.1;
        # Large bodies pass through memory in large pieces, and never through a file.
        proxy_request_buffering off;
        client_body_buffer_size 256k;
        proxy_buffers 4 256k;
        proxy_max_temp_file_size 0;
        server {{
            listen {LOOPBACK}:{port} backlog=4096;
            {tls}
            location / {{ return 404; }}
            location /api/ {{
                {limits}
                proxy_pass http://origin;
                proxy_set_header Connection "";
                proxy_set_header X-Forwarded-For $remote_addr;
            }}
            location /api/socket {{
                {limits}
                proxy_pass http://origin;
                proxy_set_header Connection upgrade;
                proxy_set_header Upgrade $http_upgrade;
            }}
        }}
    """
    return Proxy(nginx.start(rig, port, config, pinned=True), redis, tls_port)
