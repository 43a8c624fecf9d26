"""Downloads, from a mirror on loopback."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from jblend import JblendError
from jblend.host import hub

HELD, NEWER = "a" * 40, "b" * 40
FILES = {"config.json": b"{}", "tokenizer.json": b"[]", "unwanted.onnx": b"?"}


class LaggingMirror(BaseHTTPRequestHandler):
    """Its index names a commit that it does not hold."""

    def do_GET(self):
        listing = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in FILES.items()]
        pages = {f"/a/b/resolve/{at}/{name}": data for name, data in FILES.items() for at in ("main", "v1", HELD)}
        pages[f"/api/models/a/b/tree/{HELD}"] = json.dumps(listing).encode()
        for each in ("/api/models/a/b/revision/main", f"/api/models/a/b/revision/{HELD}"):
            pages[each] = json.dumps({"id": "a/b", "sha": HELD if HELD in each else NEWER}).encode()
        body = pages.get(self.path.partition("?")[0], b"")
        self.send_response(200 if body else 404)
        for header in {"Content-Length": len(body), "X-Repo-Commit": HELD, "ETag": body[:4].hex()}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET


def test_a_mirror_that_lags_supplies_the_commit_that_it_holds_which_then_opens_offline(tmp_path, monkeypatch):
    wanted = ["config.json", "tokenizer.json", "absent.jinja"]
    with ThreadingHTTPServer(("127.0.0.1", 0), LaggingMirror) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        options = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path, "token": False}
        try:
            folder = hub.download("model", "a/b", wanted, **options)
            assert hub.download("model", "a/b", wanted, revision="v1", **options) == folder
            with pytest.raises(JblendError, match=r"resolve/v2/config\.json"):
                hub.download("model", "a/b", wanted, revision="v2", **options)
            with pytest.raises(JblendError, match=r"the hub did not supply it: .*adapter_config\.json"):
                hub.download("adapter", "a/b", ["adapter_config.json"], **options)
        finally:
            server.shutdown()
    assert folder.name == HELD
    assert {each.name: each.read_bytes() for each in folder.iterdir()} == {name: FILES[name] for name in wanted[:2]}
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert hub.download("model", "a/b", wanted, **options) == folder
