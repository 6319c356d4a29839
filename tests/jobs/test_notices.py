"""`--notify`: one notice for each job or sweep, from wherever the URL can be reached."""

import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.kernel import eventually

TOKEN = "T0kenOfTheHook"
REPORTS = "from jupyter_trainer import this_job; this_job.report(loss=2.0); this_job.report(loss=0.25)"
LISTENS = """
import http.server, socket
class Hook(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        print(self.rfile.read(int(self.headers['Content-Length'])).decode(), flush=True)
        self.send_response(204); self.end_headers()
    def log_message(self, *details): pass
server = http.server.HTTPServer((socket.gethostbyname(socket.gethostname()), 0), Hook)
print('http://%s:%d/hook' % server.server_address, flush=True)
server.serve_forever()
"""


@pytest.fixture
def hook():
    """Its `texts` are those that it has accepted. It first gives the `answers` that it has been told to."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            code = server.answers.pop(0) if server.answers else 200
            server.texts += [body["text"]] if code == 200 and self.path == f"/{TOKEN}" else []
            self.send_response(code)
            self.send_header("Location", server.url)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.texts, server.answers = f"http://127.0.0.1:{server.server_port}/{TOKEN}", [], []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def holders_of_the_token(*places):
    files = [path for place in places for path in place.rglob("*") if path.is_file()]
    return [path for path in files if TOKEN.encode() in path.read_bytes()]


@pytest.mark.backends("local", "folders", "kubernetes", "ssh")
@pytest.mark.plain_on("folders")
@pytest.mark.ci_on("folders", "kubernetes")
def test_notice_is_posted_once_and_its_url_is_shown_nowhere(kernel, cli, hook, home, folder):
    shown = [kernel.run(f"%train config --notify {hook.url}").said()]
    shown += [kernel.run("%%train --dry-run\nx = 1").said()]
    shown += [kernel.run(f"%%train --name fit --notify {hook.url}\ndef step(): ...\n{REPORTS}").said()]
    kernel.run("%train save fit -o fit.zip")
    shown += [cli("get", "fit"), cli("get", "fit", "--json"), cli("list", "--json")]
    with zipfile.ZipFile(folder / "fit.zip") as saved:
        shown += [str(saved.read(name)) for name in saved.namelist()]
    assert [text.partition(" after ")[0] for text in hook.texts] == ["Job fit is Complete"]
    assert hook.texts[0].endswith(". Last metrics: loss 0.25.")
    assert (TOKEN in "".join(shown), holders_of_the_token(home / "jobs")) == (False, [])


@pytest.mark.slow
def test_job_and_sweep_post_with_nobody_watching(new_kernel, cli, hook, folder):
    kernel = new_kernel(API_KEY="very-secret")
    line = f"%%train --background --notify {hook.url} --secret-env API_KEY"
    waits = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)"
    kernel.run(f"{line} --name lone\n{waits}\nraise ValueError(os.environ['API_KEY'] + ' is wrong')")
    kernel.run(f"{line} --name grid --sweep n=range(3) --max-parallel 2\n{waits}\n{REPORTS}\n1 / n")
    kernel.kill()
    (folder / "go").touch()
    eventually(lambda: len(hook.texts) == 2)
    cli("list")
    job, sweep = sorted(hook.texts)
    assert job.startswith("Job lone is Failed after 0:00:")
    assert "ValueError: <hidden> is wrong" in job
    heading, first, *others = sweep.splitlines()
    assert (heading, len(others)) == ("Sweep grid has ended: 2 Complete, 1 Failed.", 2)
    assert first.startswith("grid-t1 is Failed")


@pytest.mark.backends("local", "folders")
@pytest.mark.slow
def test_stopped_sweep_and_a_sessions_cell_post_once_each(kernel, hook):
    line = f"%%train --name grid --background --sweep n=range(3) --max-parallel 1 --notify {hook.url}"
    kernel.run(f"{line}\nimport time; time.sleep(600)")
    kernel.run("%train stop grid")
    kernel.run(f"%train config --notify {hook.url}")
    kernel.run("%%train --name cell --session s --keep-above 1k\nlarge = bytes(5000)")
    assert kernel.value("len(large)") == 5000
    kernel.run("%train end s")
    assert [text[:20] for text in hook.texts] == ["Sweep grid has ended", "Job cell is Complete"]
    assert "3 Stopped." in hook.texts[0]


@pytest.mark.slow
def test_notebook_posts_what_the_job_could_not_and_says_if_it_cannot_either(kernel, hook):
    hook.answers = [503]
    assert not kernel.run(f"%%train --notify {hook.url}\nx = 1").warnings
    assert len(hook.texts) == 1
    hook.answers = [302, 404]
    warnings = kernel.run(f"%%train --name lost --notify {hook.url}\nx = 1").warnings
    assert "The notice about job lost was not posted, as the server has answered 404" in warnings
    assert (len(hook.texts), TOKEN in warnings) == (1, False)


@pytest.mark.backends("kubernetes", "ssh", "slurm", on_hosts=False)
@pytest.mark.slow
@pytest.mark.ci_on("ssh")
def test_remote_job_and_sweep_post_from_their_own_side(kernel):
    kernel.run(f"%%train --as hook --background\n{LISTENS}")
    eventually(lambda: kernel.value("hook.logs()"), 120)
    kernel.run("url = hook.logs()[0]")
    assert not kernel.run("%%train --name lone --notify $url\nx = 1").warnings
    assert not kernel.run("%%train --name grid --sweep n=range(2) --notify $url\nx = n").warnings
    eventually(lambda: len(kernel.value("hook.logs()")) > 2)
    texts = [json.loads(line)["text"] for line in kernel.value("hook.logs()")[1:]]
    assert [text[:20] for text in texts] == ["Job lone is Complete", "Sweep grid has ended"]


@pytest.mark.parametrize(
    "url", ["hooks.example/T0ken", "file:///T0ken", "https://me:T0ken@example.org", "http://a:T0ken"]
)
def test_bad_url_is_refused_without_being_repeated(kernel, url):
    refusal = kernel.refusal(f"%%train --notify {url}\nx = 1")
    assert refusal.startswith("--notify needs a URL that begins with https://")
    assert "T0ken" not in refusal
