"""A registry with one small image that has no Python. It runs in a container, on the engine's own loopback."""

import gzip
import hashlib
import http.server
import io
import json
import os
import tarfile
import time

PREFIX = "application/vnd.docker."
layer = io.BytesIO()
with tarfile.open(fileobj=layer, mode="w") as archive:
    entry = tarfile.TarInfo("noise")
    entry.size = 4_000_000
    archive.addfile(entry, io.BytesIO(os.urandom(entry.size)))
blobs = {}


def stored(kind, data):
    digest = "sha256:" + hashlib.sha256(data).hexdigest()
    blobs[digest] = data
    return {"mediaType": PREFIX + kind, "size": len(data), "digest": digest}


rootfs = {"type": "layers", "diff_ids": [stored("", layer.getvalue())["digest"]]}
architecture = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
config = {"architecture": architecture, "os": "linux", "config": {}, "rootfs": rootfs}
manifest = {
    "schemaVersion": 2,
    "mediaType": PREFIX + "distribution.manifest.v2+json",
    "config": stored("container.image.v1+json", json.dumps(config).encode()),
    "layers": [stored("image.rootfs.diff.tar.gzip", gzip.compress(layer.getvalue()))],
}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        data = (
            json.dumps(manifest).encode() if "/manifests/" in self.path else blobs.get(self.path.split("/")[-1], b"{}")
        )
        self.send_response(200)
        self.send_header("Content-Type", manifest["mediaType"])
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        for start in range(0, len(data), 600_000) if self.command == "GET" else ():
            self.wfile.write(data[start : start + 600_000])
            time.sleep(0.15)

    do_HEAD = do_GET


server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
