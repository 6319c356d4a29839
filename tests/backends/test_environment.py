"""A job on a machine that has only Python, and no index, gets the notebook's packages and models."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from jupyter_trainer.jobs.folder import JobFolder
from tests.parity.test_silent import compare
from tests.support.backends import HOSTS, REMOTE, host_of, ssh
from tests.support.hosts import folder_on
from tests.support.packages import install, wheel
from tests.support.tiers import marks_of, needs, read_cases

CASES = read_cases("environment.toml")
NO_INDEX = "--env PIP_NO_INDEX=1"
everywhere = pytest.mark.backends(*REMOTE, *HOSTS)


@pytest.fixture
def kernel(kernel_with_site):
    return kernel_with_site()


@pytest.mark.backends("docker", "ssh")
@pytest.mark.ci_on("ssh")
@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(case)) for name, case in CASES.items()])
def test_notebook_agrees_with_its_plain_run(name, new_kernel, tmp_path):
    compare(CASES[name], "", new_kernel, tmp_path)


@everywhere
@pytest.mark.parametrize("session", ["", pytest.param("--session s", marks=pytest.mark.thorough)])
@pytest.mark.ci_on("slurm")
def test_packages_are_copied_with_what_they_need_and_have_used(kernel, site, session, backend):
    extras = ["jt-tables; extra == 'pretty'", "jt-unused; extra == 'other'", "jt-absent; sys_platform == 'win32'"]
    install(site, "jt_top", "import jt_base", requires=["jt-base", *extras], script="import jt_top; print('script')")
    git = {"url": "https://me:s3cr3t@example.org/base.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    install(site, "jt_base", origin=git)
    for name in ("jt_tables", "jt_unused", "jt_later"):
        install(site, name)
    kernel.run("import jt_top, jt_tables, os; from importlib.util import find_spec")
    line = f"%%train {session} {NO_INDEX} --name bare\n"
    look = "print([bool(find_spec('JT_'.lower() + n)) for n in ('base', 'tables', 'unused')], flush=True)\n"
    look += "os.system('JT_TOP'.lower()); number = os.stat(jt_top.__file__).st_ino\n"
    assert kernel.run(line + look).stdout == "[True, True, False]\nscript\n"
    first = kernel.value("number")
    assert kernel.run(f"{line}import jt_later\n{look}").stdout == "[True, True, False]\nscript\n"
    assert kernel.value("number") == first or backend == "kubernetes", "only the new one is installed"
    assert "s3cr3t" not in kernel.run("!cat $JUPYTER_TRAINER_HOME/jobs/bare/plan.json").stdout


@pytest.mark.backends("ssh", "slurm")
def test_what_cannot_be_installed_is_known_before_the_inputs_leave(kernel, site):
    install(site, "jt_mac", tag="cp311-cp311-macosx_14_0_arm64")
    kernel.run("import jt_mac, os; data = os.urandom(5_000_000)")
    cell = kernel.attempt(f"%%train {NO_INDEX}\njt_mac, data")
    assert "From the notebook: No solution found" in cell.error[1]
    assert "jt-mac" in cell.error[1]
    assert "Sending" not in cell.said()


@pytest.mark.backends("slurm")
@pytest.mark.parametrize("options", ["--session s", pytest.param("--keep-warm 1m", marks=pytest.mark.thorough)])
def test_login_node_installs_for_a_worker_that_outlasts_its_job(kernel, site, home, options):
    install(site, "jt_login")
    assert kernel.run(f"%%train {options} --name early\nimport jt_login; print('ran')").stdout == "ran\n"
    job = JobFolder(home / "jobs/early")
    kinds = [json.loads(line)["kind"] for line in job.journal.read_text().splitlines()]
    assert "setup" in kinds[: kinds.index("event")], "it was installed before the job's lead began"
    assert not ssh(host_of("slurm"), f"ls -d .jupyter-trainer/jobs/{job.record.id}", check=False)


@pytest.mark.backends("ssh")
def test_host_needs_neither_pip_nor_venv(kernel, site, folder):
    install(site, "jt_alone", "WORD = 'here'")
    wheel(folder, "other", "1", "WORD = 'too'")
    with folder_on(host_of("ssh")) as there:
        hiding = "import sys; sys.modules['ensurepip'] = sys.modules['venv'] = None"
        ssh(host_of("ssh"), f'python3 -m venv --without-pip {there}; cd {there}/lib/*/site-*; echo "{hiding}" >no.pth')
        line = f"%%train --setup 'PATH={there}/bin:$PATH' --packages ./other-1-py3-none-any.whl --packages six"
        code = "import jt_alone; print(jt_alone.WORD, __import__('OTHER'.lower()).WORD, __import__('SIX'.lower()).PY3)"
        assert kernel.run(f"{line}\n{code}").stdout == "here too True\n"


class _NeedsAToken(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET


@needs("transformers")
@pytest.mark.backends("folders")
@pytest.mark.parametrize("why", ["gated", pytest.param("offline", marks=pytest.mark.thorough)])
def test_model_follows_the_notebooks_cache_and_its_token_stays(new_kernel, tmp_path, why):
    def cache(layers):
        (snapshot := repository / "snapshots" / (commit := str(layers) * 40)).mkdir(parents=True)
        (snapshot / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_layer": layers}))
        (repository / "refs/main").write_text(commit)

    (repository := tmp_path / "here/hub/models--me--tiny").joinpath("refs").mkdir(parents=True)
    (tmp_path / "here/token").write_text("hf_s3cr3t")
    kernel = new_kernel(HF_HOME=str(tmp_path / "here"))
    with ThreadingHTTPServer(("127.0.0.1", 0), _NeedsAToken) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        way = f"HF_ENDPOINT=http://127.0.0.1:{hub.server_port}" if why == "gated" else "HF_HUB_OFFLINE=1"
        code = "from transformers import AutoConfig; print(AutoConfig.from_pretrained('me/tiny').n_layer)"
        for layers in (1, 2):
            cache(layers)
            cell = kernel.run(f"%%train -e {way} -e HF_HOME={tmp_path}/there\n{code}")
            assert (cell.stdout, "me/tiny, so that is from the notebook's cache" in cell.said()) == (
                f"{layers}\n",
                True,
            )
        hub.shutdown()
    assert not (tmp_path / "there/token").exists()


@needs("datasets", "thorough")
@pytest.mark.backends("folders")
def test_data_set_that_the_notebook_has_cached_loads_by_name(new_kernel, folder, tmp_path):
    (tmp_path / "Reviews").mkdir()
    (tmp_path / "Reviews/train.csv").write_text("stars\n5\n3\n")
    kernel = new_kernel(HF_HOME=str(tmp_path / "here"), HF_HUB_OFFLINE="1")
    kernel.run(f"import datasets; datasets.load_dataset('{tmp_path}/Reviews');")
    code = "print(list(datasets.load_dataset('Reviews')['train']['stars']))"
    assert kernel.run(code).stdout == "[5, 3]\n"
    assert kernel.run(f"%%train -e HF_HUB_OFFLINE=1 -e HF_HOME={tmp_path}/there\n{code}").stdout == "[5, 3]\n"


@needs("transformers peft", "thorough")
@everywhere
@pytest.mark.parametrize("session", ["", "--session s"])
@pytest.mark.timeout(600)
def test_pretrained_model_is_loaded_by_name_and_fine_tuned(new_kernel, session, backend):
    kernel = new_kernel()
    kernel.run("import peft, torch, transformers")
    code = """
torch.manual_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
model = peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=True))
optimizer, batch = torch.optim.Adam(model.parameters(), 0.01), tokenizer("The cat sat.", return_tensors="pt")
for _ in range(3):
    (loss := model(**batch, labels=batch["input_ids"]).loss).backward(); optimizer.step(); optimizer.zero_grad()
    print(f"{loss:.2f}")
del model, optimizer, loss
"""
    memory = "--memory 4G" if backend == "slurm" else ""
    assert kernel.run(f"%%train {session} {memory} {NO_INDEX}{code}").stdout == kernel.run(code).stdout
