"""Counts a cluster's GPUs as its scheduler does, or as much of them as the account may see."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from ..capacity import Capacity, GpuCount, Machine
from .api import Api, ApiError
from .manifests import Manifest

# Not the names under which plug-ins count a GPU's memory or cores.
GPU_NAME = re.compile(r"[^/]+/gpu(\.shared)?|nvidia\.com/mig-.+|gpu\.intel\.com/(i915|xe)|habana\.ai/gaudi")
_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
_MODEL_LABELS = (
    "nvidia.com/gpu.product",
    "amd.com/gpu.product-name",
    "gpu.intel.com/product",
    "cloud.google.com/gke-accelerator",
)
_ROLE = "node-role.kubernetes.io/"


class Census:
    """One count of a cluster's GPUs. `own_resource` counts as a GPU too, whatever its name."""

    def __init__(self, api: Api, own_resource: str) -> None:
        self._api, self._own_resource = api, own_resource
        self._notes: list[str] = []

    def take(self) -> Capacity:
        target = self._api.target
        place = f"{target.context or 'This cluster'}, namespace {target.namespace}"
        return Capacity(place, self._machines(), self._notes, self._quotas(), self._own_use())

    def _machines(self) -> list[Machine] | None:
        try:
            nodes = list(self._api.items("/api/v1/nodes"))
        except ApiError as error:
            self._refused(error, "The cluster's GPUs are unknown", "list nodes")
            return None
        use: dict[str, Counter[str]] | None = {}
        if any(self._amounts(node["status"].get("capacity")) for node in nodes):
            try:
                use = self._use_by_node(self._api.items("/api/v1/pods", fieldSelector=_UNFINISHED))
            except ApiError as error:
                self._refused(error, "How many are free is unknown", "list the pods of other namespaces")
                use = None
        machines = [self._machine(node, use) for node in nodes]
        if hidden := [each.name for each in machines if any(pool.total is None for pool in each.pools)]:
            self._notes.append(
                f"The GPUs of {hidden[0]}{f' and {len(hidden) - 1} more' if hidden[1:] else ''} are unknown: "
                "its labels name a GPU, but it offers none. Its device plug-in may be down, or it uses DRA."
            )
        return machines

    def _refused(self, error: ApiError, what: str, right: str) -> None:
        if error.status != 403:
            raise error
        self._notes.append(f"{what}: your account may not {right}. An administrator can allow it.")

    def _machine(self, node: Manifest, use: dict[str, Counter[str]] | None) -> Machine:
        name, labels, status = node["metadata"]["name"], node["metadata"].get("labels", {}), node["status"]
        model = next((labels[key] for key in _MODEL_LABELS if key in labels), "")
        states = self._states(node)
        takes_pods = states[0] == "Ready" and "SchedulingDisabled" not in states
        healthy, pools = self._amounts(status.get("allocatable")), []
        for resource, total in self._amounts(status.get("capacity")).items():
            allocated = None if use is None else use.get(name, Counter())[resource]
            free = None if allocated is None else max(0, healthy[resource] - allocated)
            pools.append(GpuCount(resource, total, allocated, free if takes_pods else 0))
            if healthy[resource] < total:
                states.append(f"{total - healthy[resource]} unhealthy")
        return Machine(
            name,
            next((each["address"] for each in status.get("addresses", ()) if each["type"] == "InternalIP"), ""),
            ",".join(key.removeprefix(_ROLE) for key in labels if key.startswith(_ROLE)),
            ",".join(states),
            model,
            pools or ([GpuCount("", None, None, None)] if model else []),
        )

    def _states(self, node: Manifest) -> list[str]:
        conditions = node["status"].get("conditions", ())
        is_ready = any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)
        # Jobs tolerate the taint that is named after their GPUs, and Kubernetes' own repeat the other states.
        is_tainted = any(
            taint["effect"] != "PreferNoSchedule"
            and not self._is_gpu(taint["key"])
            and not taint["key"].startswith("node.kubernetes.io/")
            for taint in node["spec"].get("taints", ())
        )
        conditions = ["Ready" if is_ready else "NotReady"]
        if node["spec"].get("unschedulable"):
            conditions.append("SchedulingDisabled")
        if is_tainted:
            conditions.append("Tainted")
        return conditions

    def _use_by_node(self, pods: Iterable[Manifest]) -> dict[str, Counter[str]]:
        use: dict[str, Counter[str]] = defaultdict(Counter)
        for pod in pods:
            if node := pod["spec"].get("nodeName"):
                use[node] += self._use(pod["spec"])
        return use

    def _use(self, pod: Manifest) -> Counter[str]:
        """Count the most GPUs that a pod needs at once. An init container runs beside only the sidecars before it."""
        sidecars, peak = Counter[str](), Counter[str]()
        for container in pod.get("initContainers", ()):
            if container.get("restartPolicy") == "Always":
                sidecars += self._asked(container)
            else:
                peak |= sidecars + self._asked(container)
        return peak | sum(map(self._asked, pod["containers"]), sidecars)

    def _asked(self, container: Manifest) -> Counter[str]:
        resources = container.get("resources", {})
        return self._amounts(resources.get("limits", {}) | resources.get("requests", {}))

    def _own_use(self) -> int | None:
        try:
            use = self._use_by_node(self._api.items("pods", fieldSelector=_UNFINISHED))
        except ApiError:
            return None
        return sum(amounts.total() for amounts in use.values())

    def _quotas(self) -> list[GpuCount]:
        try:
            statuses = [quota.get("status", {}) for quota in self._api.items("resourcequotas")]
        except ApiError as error:
            self._refused(error, "The namespace's quota is unknown", "list resourcequotas")
            return []
        found = []
        for status in statuses:
            for key, limit in status.get("hard", {}).items():
                if self._is_gpu(resource := key.removeprefix("requests.")) and key != resource:
                    total, used = _whole(limit), _whole(status.get("used", {}).get(key, "0"))
                    found.append(GpuCount(resource, total, used, max(0, total - used)))
        return found

    def _is_gpu(self, resource: str) -> bool:
        return resource == self._own_resource or bool(GPU_NAME.fullmatch(resource))

    def _amounts(self, quantities: dict[str, str] | None) -> Counter[str]:
        return +Counter({name: _whole(text) for name, text in (quantities or {}).items() if self._is_gpu(name)})


def _whole(quantity: str) -> int:
    """Parse a Kubernetes quantity, in which a thousand is written "1k"."""
    from kubernetes.utils import parse_quantity

    return int(parse_quantity(quantity))
