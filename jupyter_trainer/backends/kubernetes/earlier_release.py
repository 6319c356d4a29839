"""The runtime for a pod that reads what an earlier release's job has left on its claim."""

import base64

from .. import bundle, remote
from . import manifests
from .api import Api
from .manifests import Manifest

_FOLDER, _FILE, _VOLUME = f"{remote.IN_CONTAINER.root}/runtime", "runtime.zip", "trainer-runtime"


def give_this_runtime(api: Api, job: Manifest, reader: Manifest) -> None:
    """Change the reader's manifest to run this release's runtime, from a new Secret. The job's own has the old one."""
    metadata = {"generateName": f"{job['metadata']['name'][:48]}-runtime-", "labels": reader["metadata"]["labels"]}
    data = {_FILE: base64.b64encode(bundle.zipped()).decode()}
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data}
    name = api.call("POST", "secrets", manifests.owned_by(job, secret))["metadata"]["name"]
    pod, container = reader["spec"], manifests.container_of(reader)
    pod["volumes"] = [*pod["volumes"], {"name": _VOLUME, "secret": {"secretName": name}}]
    container["volumeMounts"].append({"name": _VOLUME, "mountPath": _FOLDER})
    container["command"] = [
        word.replace(f"{remote.BOOT}/{_FILE}", f"{_FOLDER}/{_FILE}") for word in container["command"]
    ]
