"""One server on the loopback that answers as the Hub, W&B and MLflow do, and keeps what reached it."""

import contextlib
import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import trustme

VIEWER = {"id": "1", "entity": "lab", "username": "lab", "flags": "{}", "teams": {"edges": []}, "name": "lab"}
GRAPHQL = {
    "viewer": VIEWER | {"email": "", "admin": False, "deletedAt": None, "apiKeys": {"edges": []}},
    "serverInfo": {"cliVersionInfo": {}, "features": []},
    "upsertSweep": {
        "sweep": {"name": "sweep1", "project": {"id": "1", "name": "p", "entity": {"id": "1", "name": "lab"}}},
        "configValidationWarnings": [],
    },
    "project": {"sweep": {"id": "1", "name": "sweep1", "config": "method: grid", "state": "RUNNING"}},
}
MLFLOW_RUN = {"run": {"info": {"run_id": "a" * 32}, "data": {"params": [{"key": "lr", "value": "0.25"}]}}}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_query = (self.path == "/graphql" and b"mutation" not in body) or "paths-info" in self.path
        arrived = self.server.reads if self.command in ("GET", "HEAD") or is_query else self.server.writes
        arrived.append(f"{self.command} {self.path}")
        answers = {
            "/graphql": {"data": GRAPHQL},
            "/paths-info": [{"type": "file", "path": "rows.json", "size": 2, "oid": "1"}],
            "/runs/get": MLFLOW_RUN,
        }
        text = json.dumps(next((each for part, each in answers.items() if part in self.path), {"width": 4})).encode()
        self.send_response(200)
        for name, value in {"Content-Length": len(text), "ETag": '"1"', "X-Repo-Commit": "c" * 40}.items():
            self.send_header(name, value)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else text)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(certificates=None):
    """With a path for the certificate that clients have to trust, it speaks HTTPS."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if certificates:
            authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("127.0.0.1").configure_cert(context)
            authority.cert_pem.write_to_path(certificates)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.reads, server.writes, server.host = [], [], f"127.0.0.1:{server.server_port}"
        server.url, server.handle_error = f"http{'s' * bool(certificates)}://{server.host}", lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()
