"""Times `top node` on 500 nodes with 10,000 pods. It fills the cluster in KUBECONFIG, so give it a throw-away one."""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from jupyter_trainer.backends.kubernetes import api
from jupyter_trainer.client import gpu_counts
from jupyter_trainer.options.spec import JobSpec

NODES, PODS = 500, 10_000


def node(number):
    status = {"capacity": {"nvidia.com/gpu": "8"}, "conditions": [{"type": "Ready", "status": "True"}]}
    return "/api/v1/nodes", {"metadata": {"name": f"benchmark-{number}"}, "status": status}


def pod(number):
    container = {"name": "main", "image": "none", "resources": {"limits": {"nvidia.com/gpu": int(number < PODS // 5)}}}
    spec = {"nodeName": f"benchmark-{number % NODES}", "containers": [container]}
    return "pods", {"metadata": {"name": f"benchmark-{number}"}, "spec": spec}


def seconds(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


if __name__ == "__main__":
    if sys.argv[1:] != ["--fill-this-cluster"]:
        sys.exit(f"{__doc__} Then add --fill-this-cluster.")
    cluster, spec = api.connect(api.choose(None, None, None)), JobSpec(backend="kubernetes")
    with ThreadPoolExecutor(4) as pool:
        for objects in (map(node, range(NODES)), map(pod, range(PODS))):
            list(pool.map(lambda each: cluster.call("POST", *each, wait_s=60) and None, objects))
    print("allocated:", gpu_counts.shared(spec)["gpus_allocated"])
    for name, count in (("shared", gpu_counts.shared), ("fresh", gpu_counts.measure)):
        print(f"{name}: {statistics.median(seconds(lambda count=count: count(spec)) for _ in range(5)):.3f} s")
