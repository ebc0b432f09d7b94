"""A model hub on loopback, or in a test's own network."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

COMMIT = "ab" * 20


def hub_server(folder, asked, host="127.0.0.1"):
    """Has `folder` as the model acme/tiny, and lists the files asked for."""

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def do_HEAD(self):
            path, body = self.path.partition("?")[0], None
            file = folder / path.rpartition("/")[2]
            if path == "/api/models/acme/tiny":
                siblings = [{"rfilename": file.name} for file in folder.iterdir()]
                body = json.dumps({"id": "acme/tiny", "sha": COMMIT, "siblings": siblings}).encode()
            elif path.startswith("/acme/tiny/resolve/") and file.exists():
                asked.append(file.name)
                body = file.read_bytes()
            self.send_response(404 if body is None else 206 if "Range" in self.headers else 200)
            if body and "Range" in self.headers:
                end = int(self.headers["Range"].rpartition("-")[2]) + 1
                self.send_header("Content-Range", f"bytes 0-{len(body[:end]) - 1}/{len(body)}")
                body, asked[-1] = body[:end], f"start of {file.name}"
            self.send_header("X-Error-Code", "EntryNotFound" if "tiny" in path else "RepoNotFound")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            return body or b""

        def log_message(self, *args):
            pass

    return ThreadingHTTPServer((host, 0), Hub)


@contextmanager
def hub_of(folder, monkeypatch, cache):
    asked = []
    with hub_server(folder, asked) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield asked
        finally:
            server.shutdown()
