"""The workloads of the local backend."""

import json
import shutil

import psutil
from bench import cell_s, peak_mb, seconds

from jupyter_trainer.client import warm
from jupyter_trainer.jobs import home

LOAD = "%load_ext jupyter_trainer"
# Its own result() looks once a second, which would flatter us.
SUBMITIT = """
import submitit, time
def submit(function, *arguments, tasks=1):
    executor = submitit.LocalExecutor("submitit")
    executor.update_parameters(timeout_min=30, tasks_per_node=tasks)
    job = executor.submit(function, *arguments)
    while not job.done():
        time.sleep(0.005)
    return job.results()[0]
"""
IPYPARALLEL = "import ipyparallel\nclient = ipyparallel.Cluster(n=1, log_level=40).start_and_connect_sync()"
TORCH = "import torch; answer = float(torch.ones(42).sum())"
ALL_REDUCE = (
    "import torch, torch.distributed as dist; dist.init_process_group('gloo'); total = torch.tensor([21.0]); "
    "dist.all_reduce(total); answer = total.item(); dist.destroy_process_group()"
)
JOIN = "submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False); "
ANSWERED = "globals().pop('answer') == 42"
TRAINING = """
import time, torch
from jupyter_trainer import this_job
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10))
x, y = torch.randn(256, 256), torch.randint(10, (256,))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def train(steps):
    own_s = 0
    for step in range(steps):
        began = time.perf_counter()
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        own_s += time.perf_counter() - began
        this_job.report(step, loss=loss)
    return own_s
"""


def function(code):
    return f"def work():\n    {code}\n    return answer\n"


def first(bench):
    row, beside = (
        bench.row("`%load_ext` and a first trivial cell", "submitit", 1),
        bench.row("`%load_ext` and a first trivial cell", "ipyparallel"),
    )
    for _ in range(bench.rounds):
        with bench.kernel() as kernel:
            row.theirs.append(cell_s(kernel, f"{SUBMITIT}answer = submit(lambda: 42)", ANSWERED))
        warm.end_idle()
        with bench.kernel() as kernel:
            row.ours.append(cell_s(kernel, LOAD) + cell_s(kernel, "%%train\nanswer = 42", ANSWERED))
    with bench.kernel() as kernel:
        beside.ours = row.ours
        beside.theirs.append(cell_s(kernel, f"{IPYPARALLEL}\nanswer = client[0].apply_sync(lambda: 42)", ANSWERED))
        kernel.run("client.cluster.stop_cluster_sync()")


def again(bench):
    works = (
        ("A trivial cell, again", "answer = 42", 1, 0.15),
        ("A cell that imports torch, again", TORCH, 1, 0.1),
        ("Two-rank `all_reduce`, again", ALL_REDUCE, 2, 0.2),
    )
    with bench.kernel(LOAD) as kernel, bench.kernel(SUBMITIT) as peer:
        for name, code, ranks, target in works:
            cell, job = f"%%train --nproc {ranks}\n{code}", function(JOIN * (ranks > 1) + code)

            def back_to_back(cell=cell):
                kernel.run(cell)
                return cell_s(kernel, cell, ANSWERED)

            def theirs(job=job, ranks=ranks):
                return cell_s(peer, f"{job}answer = submit(work, tasks={ranks})", ANSWERED)

            # A rank that is at torch's rendezvous before rank 0 waits about half a second, in one run of four.
            bench.in_turn(bench.row(name, "submitit", target), back_to_back, theirs, 3 * bench.rounds)


def sweep(bench):
    work = "60 trivial trials, two at a time"
    sixty, polled = bench.row(work, "submitit", 0.05), bench.row(work, "submitit, asked every 5 ms")
    each = bench.row("Each of 1,000 such trials", "each of 60", 1, "ms")

    def trials_s(count):
        cell = f"%%train --as sweep --sweep n=range({count}) --max-parallel 2\ny = 2 * n"
        return cell_s(kernel, cell, f"[row['y'] for row in sweep.table()] == list(range(0, {2 * count}, 2))")

    def in_pairs_s(call):
        cell = f"with ThreadPoolExecutor(2) as two: ys = list(two.map(lambda n: {call}, range(60)))"
        return cell_s(peer, cell, "ys == list(range(0, 120, 2))")

    pool = "from concurrent.futures import ThreadPoolExecutor"
    with bench.kernel(LOAD) as kernel, bench.kernel(SUBMITIT, pool) as peer:
        trials_s(2)
        sixty.ours = polled.ours = [trials_s(60) for _ in range(bench.rounds)]
        sixty.theirs.append(in_pairs_s("submitit.LocalExecutor('submitit').submit(lambda: 2 * n).result()"))
        polled.theirs.append(in_pairs_s("submit(lambda: 2 * n)"))
        each.theirs = [1000 * took / 60 for took in sixty.ours]
        each.ours.append(trials_s(1000))


def _arrays(megabytes):
    """Cells that make the input, run a job on it, and check its result."""
    make = (
        f"x = y = None; import gc, numpy as np; gc.collect(); x = np.random.default_rng().random({megabytes * 125_000})"
    )
    return make, "y = x[::5] + 1", "y.nbytes * 5 == x.nbytes and y[-1] == x[-5] + 1"


def everyone(kernel):
    """The kernel, and all that it has started: the worker, its template and the rank."""
    return lambda: [(own := psutil.Process(kernel.manager.provisioner.pid)), *own.children(recursive=True)]


def _forget(kernel, bench):
    kernel.run("%train clean --all")
    shutil.rmtree(bench.folder / "submitit", ignore_errors=True)


def data(bench):
    make, work, check = _arrays(500)
    new, same = bench.row("500 MB in, 100 MB out", "submitit", 0.7), bench.row("The same again", "submitit", 0.35)
    sent = bench.row("Sent for the same again", "the limit", 1, "MB")
    memory = bench.row("Peak memory for it, all processes", "the data", 1.3, "MB")
    sent.theirs, memory.theirs = [1], [600]
    with bench.kernel(LOAD) as kernel, bench.kernel(SUBMITIT) as peer:
        for _ in range(bench.rounds):
            _forget(kernel, bench)
            kernel.run("%%train\nimport numpy")
            peer.run(make)
            new.theirs.append(cell_s(peer, "y = submit(lambda x: x[::5] + 1, x)", check))
            kernel.run(make)
            new.ours.append(cell_s(kernel, f"%%train\n{work}", check))
            same.theirs.append(cell_s(peer, "y = submit(lambda x: x[::5] + 1, x)", check))
            same.ours.append(cell_s(kernel, f"%%train\n{work}", check))
            sent.ours.append(kernel.command("get")["bytes_sent"] / 1e6)
            _forget(kernel, bench)
            kernel.run(make)
            memory.ours.append(peak_mb(lambda: kernel.run(f"%%train\n{work}"), everyone(kernel)))
        _forget(kernel, bench)


def scaling(bench):
    time, used, memory = (
        bench.row("5 GB in, 1 GB out", "a tenth of it", 10),
        bench.row("The same, in memory that was just used", "a tenth of it", 10),
        bench.row("Peak memory for that", "a tenth of it", 10, "MB"),
    )
    # A virtual machine may return free memory to its host, and is then slow to use it again. The small job fits into
    # what was freed a moment ago, and the large one does not, unless there is that much for both.
    use_memory = "assert np.ones(10**10, 'uint8')[-1]"
    with bench.kernel(LOAD) as kernel:
        for _ in range(min(bench.rounds, 3)):
            for megabytes, side in ((500, "theirs"), (5000, "ours")):
                make, work, check = _arrays(megabytes)
                cell = f"%%train\n{work}"
                for row, before in ((time, make), (used, f"{make}; {use_memory}")):
                    _forget(kernel, bench)
                    kernel.run(before)
                    getattr(row, side).append(cell_s(kernel, cell, check))
                _forget(kernel, bench)
                kernel.run(make)
                getattr(memory, side).append(peak_mb(lambda cell=cell: kernel.run(cell), everyone(kernel)))
        _forget(kernel, bench)


def logs(bench):
    code = "for number in range(1_000_000): print('line', number)"
    memory = bench.row("The kernel's growth for them", "the limit", 1, "MB")
    with bench.kernel(LOAD, "%%train\npass") as kernel, bench.kernel() as plain:
        own = [psutil.Process(kernel.manager.provisioner.pid)]
        memory.ours, memory.theirs = [peak_mb(lambda: kernel.run(f"%%train\n{code}"), lambda: own)], [50]
        none_lost = "job.logs() == [f'line {number}' for number in range(1_000_000)]"
        row = bench.row("A million log lines", "the plain cell", 1)
        bench.in_turn(
            row,
            lambda: cell_s(kernel, f"%%train --as job\n{code}", none_lost),
            lambda: cell_s(plain, code),
            rounds=min(bench.rounds, 2),
        )


def training(bench):
    with bench.kernel(LOAD, TRAINING, "train(100)") as kernel:
        steps = round(20 * 1000 / min(cell_s(kernel, "train(1000)") for _ in range(3)))
        code = f"torch.set_num_threads(1); own_s = train({steps})"
        kernel.run("%%train\ntrain(1)")
        row = bench.row("A 20 s training loop that reports each step", "the plain cell", 1.02)
        # A machine whose speed drifts cannot tell 2% between two runs, but can within one.
        within = bench.row(row.work, "its steps alone, timed in the job", 1.02)
        within.ours = row.ours
        for _ in range(bench.rounds):
            row.theirs.append(cell_s(kernel, code))
            row.ours.append(cell_s(kernel, f"%%train --as job\n{code}", f"len(job.metrics()) == {steps}"))
            within.theirs.append(kernel.value("own_s"))


def listing(bench):
    row, limit = (
        bench.row("`list` with 2,000 jobs", "with 200", 10),
        bench.row("`list` with 2,000 jobs", "the limit", 1),
    )
    with bench.kernel(LOAD, "%train clean --all", "%%train --name original\nanswer = 42") as kernel:
        original, made = home.home() / "jobs/original", 1
        record = json.loads((original / "job.json").read_text())
        for count, figures in ((200, row.theirs), (2000, row.ours)):
            for number in range(made, count):
                copy = shutil.copytree(original, original.with_name(f"copy-{number}"))
                (copy / "job.json").write_text(json.dumps(record | {"name": copy.name, "id": f"{number:016x}"}))
            made = count
            assert len(kernel.command("list")) == count
            figures += [seconds(kernel.run, "%train list") for _ in range(bench.rounds)]
        limit.ours, limit.theirs = row.ours, [1]
        kernel.run("%train clean --all")
