"""An HTTP proxy in front of a real etcd, which can turn writes away as an overloaded etcd does."""

import http.client
import http.server
import threading

# etcd 3.4 answers this, with the status 500, while it has 5,000 writes that it has yet to apply.
_BUSY = (
    b'{"error":"etcdserver: too many requests","message":"etcdserver: too many requests","code":2}'
)
_WRITES = ("/v3/kv/txn", "/v3/lease/grant", "/v3/lease/revoke")


class EtcdProxy(http.server.ThreadingHTTPServer):
    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = upstream  # Changing it affects only later requests.
        self.is_overloaded = False
        self.refused = 0
        self.url = f"etcd://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.is_overloaded and self.path in _WRITES:
            self.server.refused += 1
            self._answer(500, [_BUSY])
            return
        connection = http.client.HTTPConnection(self.server.upstream)
        try:
            connection.request(self.command, self.path, body)
            response = connection.getresponse()
            self._answer(response.status, iter(response.read1, b""))
        except (ConnectionError, http.client.IncompleteRead):
            pass  # One end has gone, and closing both connections tells the other.
        finally:
            connection.close()

    do_GET = do_POST

    def log_message(self, *arguments):
        pass

    def _answer(self, status, chunks):
        self.send_response(status)
        self.end_headers()
        for chunk in chunks:
            self.wfile.write(chunk)
