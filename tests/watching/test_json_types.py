"""What a real server and kernel send fits the types from which the TypeScript's are made."""

import os

import msgspec
import pytest

from jupyter_trainer.jobs import json_types
from tests.gpus.test_gpus import NVML
from tests.support.kernel import eventually

CELL = """
import time
from jupyter_trainer import this_job
this_job.report(1, loss=rate); print('up'); kept = bytes(5000); score = rate
"""


@pytest.mark.slow
def test_replies_fit_their_types(new_kernel, new_server, folder):
    (folder / "pynvml.py").write_text(NVML)
    (folder / "nvidia-smi").write_text("#!/bin/sh\necho '2, GPU-2abc, 87, 2048, 16384'")
    (folder / "nvidia-smi").chmod(0o755)
    server = new_server(PYTHONPATH=os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")]))
    kernel = new_kernel(PATH=f"{folder}{os.pathsep}{os.environ['PATH']}")
    kernel.run("rate = 1")
    kernel.run(f"%%train --name kept --session s --keep-above 1k{CELL}")
    kernel.run("rate = 0.5")
    kernel.run(f"%%train --name warm --keep-warm 1m --out score{CELL}")
    cell = kernel.start(f"%%train --name live --keep-warm 0 --gpus 1{CELL}time.sleep(600)")
    kernel.until(lambda cell: cell.stdout)
    eventually(lambda: server.call("jobs/live")["instances"][0]["usage"])

    # Each list must have something in it, or its items' type would go unchecked.
    listing = msgspec.convert(server.call("jobs"), json_types.Listing)
    assert (len(listing["jobs"]), bool(listing["warm"]), bool(listing["sessions"][0]["kept"])) == (3, True, True)
    job = msgspec.convert(server.call("jobs/live"), json_types.Job)
    assert all([job["charts"], job["loads"], job["events"], job["instances"][0]["usage"]["gpus"]])
    assert msgspec.convert(server.call("jobs/live/log"), json_types.LogPage)["lines"] == [(1, 0, "up")]
    assert msgspec.convert(server.call("jobs/live/debug", "POST"), json_types.Debugging)["port"]
    machine = msgspec.convert(server.call("gpus")["places"], list[json_types.Place])[0]["nodes"][0]
    assert all([machine["pools"], machine["devices"]])
    comparison = msgspec.convert(server.call("comparison", "POST", sent=listing["jobs"]), json_types.Comparison)
    assert {part for part, _ in comparison["columns"]} >= {"params", "metrics"}
    values = msgspec.convert(server.call("values", "POST", sent=listing["jobs"])["runs"], list[json_types.RunValues])
    assert [(run["params"]["rate"], run["metrics"]["loss"]) for run in values] == [(0.5, 0.5), (0.5, 0.5), (1, 1)]
    changes = msgspec.convert(server.call("difference", "POST", sent=listing["jobs"][::2]), json_types.Difference)
    assert all([changes["options"], changes["inputs"], changes["code"]])
    assert msgspec.convert(kernel.facts(cell), json_types.CardFacts)["job"]["name"] == "live"
