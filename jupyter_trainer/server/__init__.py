"""The Jupyter server extension: routes for the sidebar and the cards, and a home for jobs whose kernel has died."""

import os
from typing import Any

from jupyter_server.utils import url_path_join

from ..capture.environment import hash_seeds
from .handlers import ROUTES
from .job_index import JobIndex


def _load_jupyter_server_extension(app: Any) -> None:
    _seed_kernels(app.kernel_manager)
    job_index = JobIndex(app.log)
    job_index.start()
    base = url_path_join(app.web_app.settings["base_url"], "jupyter-trainer")
    app.web_app.add_handlers(".*$", [(f"{base}/{path}", cls, {"job_index": job_index}) for path, cls in ROUTES.items()])


def _seed_kernels(manager: Any) -> None:
    """Give each new kernel a hash seed that is as random as ever, and that its jobs can learn."""
    prepare = manager.pre_start_kernel

    def prepare_with_seed(kernel_name: str | None, options: dict[str, Any]) -> Any:
        options["env"] = hash_seeds.with_known_seed(options.get("env") or os.environ)
        return prepare(kernel_name, options)

    manager.pre_start_kernel = prepare_with_seed
