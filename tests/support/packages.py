"""Distributions that no public index has, and a server for them."""

import base64
import json
import os
import threading
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


def _files(name, version, code, requires, tag, more):
    info, about = f"{name}-{version}.dist-info", "".join(f"Requires-Dist: {each}\n" for each in requires)
    about += "".join(f"Provides-Extra: {each.split(chr(39))[1]}\n" for each in requires if "extra ==" in each)
    return info, {
        **({} if code is None else {f"{name}.py": f"__version__ = {version!r}\n{code}"}),
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{about}",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        **{key.replace("INFO", info): text for key, text in more.items()},
    }


def wheel(folder, name, version, code="", *, requires=(), tag="py3-none-any", more=None):
    """`more` has further files, in whose names INFO stands for the `.dist-info`."""
    info, files = _files(name, version, code, requires, tag, more or {})
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := folder / f"{name}-{version}-{tag}.whl", "w") as archive:
        for each, text in files.items():
            archive.writestr(each, text)
        archive.writestr(f"{info}/RECORD", "".join(f"{each},,\n" for each in [*files, f"{info}/RECORD"]))
    return path


def install(site, name, code="", *, version="1.0", requires=(), tag="py3-none-any", origin=None, script="", more=None):
    """Put a distribution there as an installer would."""
    more = (more or {}) | {"INFO/salt": os.urandom(8).hex()}
    more |= {"INFO/direct_url.json": json.dumps(origin)} if origin else {}
    more |= {f"../../../bin/{name}": f"#!/nowhere/python\n{script}"} if script else {}
    info, files = _files(name, version, code, requires, tag, more)
    files[f"{info}/RECORD"] = "".join(f"{each},{hash(text)},{len(text)}\n" for each, text in files.items())
    for each, text in files.items():
        (path := site / each).parent.resolve().mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)


@contextmanager
def serving(folder, login=None):
    """Yield the address of a server of that folder's files. With a `login`, it asks for that "user:password"."""

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            if not login or self.headers["Authorization"] == f"Basic {base64.b64encode(login.encode()).decode()}":
                return super().send_head()
            return self.send_error(401)

        def log_message(self, *details):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
