"""One nginx process, with what the origin and the peers have in common."""

from bench.host import NGINX_MODULES
from bench.rig import Rig, Server


def start(rig: Rig, port: int, http: str, pinned: bool = False) -> Server:
    # The built-in folders for temporary files are writable by root alone.
    temporary = "".join(
        f"{kind}_temp_path {rig.path(kind)};"
        for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    config = f"""
        load_module {NGINX_MODULES}/ndk_http_module.so;
        load_module {NGINX_MODULES}/ngx_http_lua_module.so;
        daemon off;
        master_process off;
        pid {rig.path("nginx.pid")};
        error_log stderr error;
        events {{ worker_connections 16000; multi_accept on; }}
        http {{
            {temporary}
            access_log off;
            keepalive_requests 1000000000;
            keepalive_timeout 1h;
            client_max_body_size 0;
            {http}
        }}
    """
    return rig.serve(port, "nginx", "-c", rig.write("nginx.conf", config), pinned=pinned)
