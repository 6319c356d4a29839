"""The workloads of real data, real models and real packages."""

from bench import cell_s
from on_this_machine import ANSWERED, LOAD
from tenfold import ARRAY, tenfold

from tests.support.backends import IMAGE, KUBECONFIG

CLAIM = "training-data"
ROWS = "rows = [{{'id': n, 'text': f'row {{n}}', 'score': n / 7}} for n in range({})]"
READ_ROWS = "%%train\ntotal = sum(row['id'] for row in rows)"
TEXTS = "texts = [f'[CLS] is {{n}} a question? [SEP]' for n in range({})]"
READ_TEXTS = "%%train\ntotal = sum(map(len, texts))"
MODEL = """
import torch
model = None
model = torch.nn.ModuleList(torch.nn.Linear(512, 512) for _ in range({} // 2))
before = model[-1].bias.sum().item()
"""
CHANGE = "with torch.no_grad():\n    for each in model.parameters(): each += 1\n"
IS_CHANGED = "abs(model[-1].bias.sum().item() - before - 512) < 1"
SAVE_AND_LOAD = f"""
torch.save(model, "model.pt"); model = torch.load("model.pt", weights_only=False)
{CHANGE}torch.save(model, "model.pt"); model = torch.load("model.pt", weights_only=False)
"""
SENT = "print('sent', open('/sys/class/net/eth0/statistics/tx_bytes').read().strip(), len(data))"


def _pickle_s(kernel, name):
    return cell_s(kernel, f"import pickle; pickle.loads(pickle.dumps({name}));")


def small_objects(bench):
    check = "total == len(rows) * (len(rows) - 1) // 2"
    with bench.kernel(LOAD, ROWS.format(500_000)) as kernel:
        bench.in_turn(
            bench.row("500,000 small dicts that the cell only reads", "`pickle.dumps` and `loads`", 3),
            lambda: cell_s(kernel, READ_ROWS, check),
            lambda: _pickle_s(kernel, "rows"),
        )
        tenfold(bench, kernel, "dicts", ROWS, 500_000, READ_ROWS, check)


def texts(bench):
    check = "total == sum(map(len, texts))"
    load = f"{LOAD}\n%train config -b docker --keep-warm 5m"
    with bench.kernel(load, TEXTS.format(100_000)) as kernel:
        row = bench.row("100,000 strings with `?` and `[`, to a warm container", "an empty job and a pickle", 3)
        bench.in_turn(
            row,
            lambda: cell_s(kernel, READ_TEXTS, check),
            lambda: cell_s(kernel, "%%train\nanswer = 42", ANSWERED) + _pickle_s(kernel, "texts"),
        )
        tenfold(bench, kernel, "strings", TEXTS, 100_000, READ_TEXTS, check, load=load)


def model(bench):
    def timed(cell):
        kernel.run(MODEL.format(800))
        return cell_s(kernel, cell, IS_CHANGED)

    with bench.kernel(LOAD) as kernel:
        bench.in_turn(
            bench.row("A model of 800 tensors and 420 MB, all changed", "`torch.save` and `load`, both ways", 0.7),
            lambda: timed(f"%%train\n{CHANGE}"),
            lambda: timed(SAVE_AND_LOAD),
        )
        tenfold(bench, kernel, "tensors", MODEL, 800, f"%%train\n{CHANGE}", IS_CHANGED, rounds=min(bench.rounds, 2))


def _packages(bench, place, options):
    cell = "\nimport numpy; answer = int(numpy.ones(42).sum())"
    with bench.kernel(LOAD, "import numpy") as kernel:
        bench.in_turn(
            bench.row(f"A second job that needs NumPy, {place}", "an image that has it", 1.5),
            lambda: cell_s(kernel, f"%%train {options}{cell}", ANSWERED),
            lambda: cell_s(kernel, f"%%train {options} --image {IMAGE}{cell}", ANSWERED),
            rounds=3 * bench.rounds,  # A pod starts on one tick of the kubelet or on the next.
        )


def container_packages(bench):
    _packages(bench, "in Docker", "-b docker")


def cluster_packages(bench):
    _packages(bench, "on Kubernetes", f"-b kubernetes --kubeconfig {KUBECONFIG} --storage {CLAIM}")


def eight_nodes(bench):
    row = bench.row("200 MB to 8 nodes: what leaves the busiest", "the data", 3, "MB")
    with bench.kernel(LOAD, "import os; data = os.urandom(200_000_000)") as kernel:
        kernel.run(f"%%train -b docker --nodes 8 --as job\n{SENT}")
        sent = [int(line.split()[-2]) for line in kernel.value("job.logs(instance='all')") if "sent" in line]
    assert len(sent) == 8
    row.ours, row.theirs = [max(sent) / 1e6], [200]
    load = f"{LOAD}\n%train config -b docker --nodes 8 --keep-warm 5m"
    with bench.kernel(load) as kernel:
        cell, check = "%%train\ntotal = x.sum()", "total == x.sum()"
        tenfold(bench, kernel, "data for 8 nodes", ARRAY, 25_000_000, cell, check, load=load, imports="numpy", rounds=3)
