import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from filelock import FileLock

from jupyter_trainer.client import warm
from jupyter_trainer.client.registry import stored_jobs
from jupyter_trainer.jobs import sessions
from jupyter_trainer.options import config
from jupyter_trainer.options.spec import all_options, backend_entry_points
from jupyter_trainer.sessions import upkeep
from tests.support import plugins, tiers
from tests.support.backends import (
    HOST_PYTHON,
    HOSTS,
    IMAGE,
    IS_REQUIRED,
    REMOTE,
    account_of_pods,
    configure,
    kubectl,
    remove_package_volumes,
    where,
    why_absent,
)
from tests.support.cluster import Tenant, nvidia_class
from tests.support.kernel import Kernel
from tests.support.server import Server

PROGRAMS = Path(sys.executable).parent
_RESET_ENVIRONMENT = """
import os, psutil
from jupyter_trainer.capture.environment.packages import changed_variables
for name in changed_variables():
    del os.environ[name]
    if (first := psutil.Process().environ().get(name)) is not None:
        os.environ[name] = first
"""
"""A job names the variables that were set in its kernel, so one test's must not be there in the next."""


@pytest.fixture(scope="session", autouse=True)
def _own_jupyter(tmp_path_factory):
    # A run in a shell's background ignores interrupts, and so would the commands that it starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp(name.lower())))
        patch.setenv("PATH", f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}")
        plugins.install_example(site := tmp_path_factory.mktemp("site"))
        patch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(site)])))
        patch.syspath_prepend(site)
        for cached in (backend_entry_points, all_options):
            cached.cache_clear()
        patch.delenv("JPY_SESSION_NAME", raising=False)
        # No test finds the cluster unless its backend is Kubernetes.
        patch.setenv("KUBECONFIG", os.devnull)
        yield


@pytest.fixture
def _tenants():
    """They outlast the home, whose jobs are deleted with their accounts."""
    yield (made := [])
    for each in made:
        each.remove()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, _tenants):
    """Each test has its own jobs, config and working folder, and leaves no job running."""
    monkeypatch.setenv("JUPYTER_TRAINER_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("JUPYTER_CONFIG_DIR", str(tmp_path / "config"))
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")
    monkeypatch.setattr(config, "kernel_defaults", {})
    yield tmp_path / "home"
    for job in stored_jobs():
        job.delete(here_only=job.folder.visiting.exists())
    for session in sessions.all_sessions():
        upkeep.remove(session)
    warm.end_idle()
    remove_package_volumes(tmp_path / "home")


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(
        report.longrepr[2].removeprefix("Skipped: ") for report in terminalreporter.stats.get("skipped", ())
    )
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count} skipped: {reason}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A test that waited in vain says little. What became of its jobs says why."""
    report = yield
    if report.failed and report.when == "call":
        for job in stored_jobs()[:5]:
            paths = [path for path in (job.folder.status, job.folder.journal, job.folder.diagnostics) if path.exists()]
            report.sections.append((f"Job {job.name}", "\n".join(path.read_text()[-2000:] for path in paths)))
            if job.folder.spec.backend == "kubernetes":
                report.sections.append((f"Pods of {job.name}", account_of_pods(job.folder.record.id)))
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """This runs before pytest selects by markers."""
    for item in items:
        tiers.apply(item)


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("backends"):
        names = tiers.backends_of(mark)
        metafunc.parametrize("backend", [pytest.param(n, marks=getattr(pytest.mark, n)) for n in names], indirect=True)


@pytest.fixture(autouse=True)
def backend(request, home):
    """Chosen in the config file, so that the cells are the same on every backend."""
    name = getattr(request, "param", "local")
    if name == "folders":
        (scratch := home.with_name("scratch")).mkdir()
        configure(backend=name, scratch=str(scratch))
    elif name != "local":
        if reason := why_absent(name):
            (pytest.fail if IS_REQUIRED else pytest.skip)(reason)
        configure(backend=name, **where(name))
    return name


@pytest.fixture
def site(tmp_path):
    """A folder for distributions that only the kernel has."""
    (made := tmp_path / "prefix/lib/python/site-packages").mkdir(parents=True)
    return made


@pytest.fixture
def kernel_with_site(new_kernel, site):
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    return lambda **env: new_kernel(PYTHONPATH=path, **env)


@pytest.fixture
def libraries(backend):
    """Jobs get an image with torch and the like, if there is one. Otherwise they install what they need."""
    if backend in REMOTE and IMAGE:
        configure(image=IMAGE)
    if backend in HOSTS and HOST_PYTHON:
        configure(python=HOST_PYTHON)


@pytest.fixture
def crds(backend, tmp_path_factory):
    """Held by each test that uses a TrainJob, as one of them changes its CRD."""
    if "trainjobs" not in kubectl("api-resources", "--output=name"):
        (pytest.fail if IS_REQUIRED else pytest.skip)("the cluster lacks Kubeflow's CRDs")
    return FileLock(tmp_path_factory.getbasetemp().parent / "crds.lock")


@pytest.fixture
def folder(home):
    return Path.cwd()


@pytest.fixture
def new_kernel(folder):
    kernels = []

    def start(place=folder, **env):
        kernels.append(Kernel(place, env))
        return kernels[-1]

    yield start
    for each in kernels:
        each.close()


@pytest.fixture(scope="session")
def _spare():
    kernels = []
    yield kernels
    for each in kernels:
        each.close()


@pytest.fixture
def kernel(_spare, folder, tmp_path_factory):
    """An emptied kernel that other tests have used, which saves importing torch again."""
    if _spare and not _spare[0].cell.is_done:
        _spare.pop().close()
    if not _spare:
        _spare.append(Kernel(folder))
    env = {name: os.environ[name] for name in ("JUPYTER_TRAINER_HOME", "JUPYTER_CONFIG_DIR")}
    users = f"[name for name, module in sys.modules.items() if {str(tmp_path_factory.getbasetemp())!r} in repr(module)]"
    _spare[0].run(f"import sys; [sys.modules.pop(name) for name in {users}];")
    _spare[0].run(_RESET_ENVIRONMENT)
    _spare[0].run(f"import os; os.chdir({str(folder)!r}); os.environ.update({env})\n%train config --reset")
    # `%reset` collects garbage twice, which is slow once torch is imported. Once is enough.
    _spare[0].run("import gc; gc.freeze()\n%reset -f\nimport gc; gc.unfreeze(); gc.collect(); del gc")
    return _spare[0]


@pytest.fixture
def usual_runtime_class(tmp_path_factory):
    """For the tests that ask the cluster for GPUs, as others take the class `nvidia` away or break it."""
    with nvidia_class(tmp_path_factory, "nvidia"):
        yield


@pytest.fixture
def tenant(tmp_path, _tenants):
    _tenants.append(Tenant(tmp_path / "kubeconfig"))
    return _tenants[-1]


@pytest.fixture
def new_server(folder):
    servers = []

    def start(*options, **env):
        servers.append(Server(folder, *options, env=env))
        return servers[-1]

    yield start
    for each in servers:
        each.close()


@pytest.fixture
def cli():
    def run(*words, code=0):
        done = subprocess.run(["jupyter", "trainer", *words], capture_output=True, text=True, check=False)
        assert done.returncode == code, done
        assert "jupyter_trainer/" not in done.stderr, done.stderr
        return done.stdout if code == 0 else done.stderr

    return run


@pytest.fixture
def new_lab(new_server, folder):
    """JupyterLab in Chromium. An error in the page that names the extension fails the test."""
    from playwright.sync_api import sync_playwright

    from tests.support.lab import CHROMIUM, QUIET, Lab

    if not CHROMIUM:
        (pytest.fail if IS_REQUIRED else pytest.skip)("there is no Chromium on the PATH")
    labs = []
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET) as browser:

        def start(*options, server=None):
            labs.append(Lab(browser, server or new_server(*options), folder))
            return labs[-1]

        yield start
        for lab in labs:
            lab.page.screenshot(path=folder.parent / "last.png")
    assert not [error for lab in labs for error in lab.errors if "jupyter-trainer" in error or "blob:" in error]
