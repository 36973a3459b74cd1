"""A real nginx on loopback, with a bare proxy_pass."""

import contextlib
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.needs import require
from tests.support.waiting import eventually

_TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


@contextlib.contextmanager
def nginx(*urls, settings=""):
    """Yield the URL of a proxy that sends requests to each of `urls` in turn."""
    binary = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    require(binary, "nginx", "apt-get install nginx-light")
    with tempfile.TemporaryDirectory(prefix="meshrdma-nginx-") as folder, socket.socket() as held:
        # A socket that is bound and does not listen keeps the port from other programs.
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        address = held.getsockname()
        first = urlsplit(urls[0])
        servers = "".join(f"server {urlsplit(url).netloc};" for url in urls)
        paths = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in _TEMPORARY)
        Path(folder, "conf").write_text(
            f"daemon off; master_process off; pid {folder}/pid; events {{}}"
            f"http {{ access_log off; {paths} {settings} upstream replicas {{ {servers} }}"
            f"server {{ listen 127.0.0.1:{address[1]};"
            f"location /mesh/ {{ proxy_pass {first.scheme}://replicas{first.path}/; }} }} }}"
        )
        with subprocess.Popen([binary, "-e", f"{folder}/log", "-c", f"{folder}/conf"]) as process:
            try:
                eventually(lambda: _is_listening(address), "nginx's start")
                yield f"http://127.0.0.1:{address[1]}/mesh"
            finally:
                process.kill()


def _is_listening(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0
