"""Runs a whole notebook for `submit FILE.ipynb`, with nbclient, in a kernel that is this rank's child."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from ...errors import TrainerError
from ..folder import notebooks
from ..folder.layout import Layout, load
from ..folder.plan import Plan, Project
from . import file_questions, hub_cache, link, project_files

_KERNEL = "from jupyter_trainer.runtime.rank.notebook import be_kernel; be_kernel()"


def run(packed: bytes) -> None:
    """`packed` is JSON: the `notebook`, and the `code` that is to run in the place of each cell's."""
    import nbformat
    from nbclient.exceptions import CellExecutionError, DeadKernelError

    given = json.loads(packed)
    notebook = nbformat.from_dict(given["notebook"])
    client, told = _client(notebook), [json.dumps(cell) for cell in notebook.cells]

    def tell_changes() -> None:
        """A cell may also update the displays of an earlier one."""
        for index, cell in enumerate(notebook.cells):
            if (text := json.dumps(cell)) != told[index] or index == running:
                told[index] = text
                _tell(index=index, cell=cell)

    _tell(whole=notebook)
    env = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    with client.setup_kernel(env=env, cleanup_kc=True):
        notebook.metadata.language_info = client.wait_for_reply(client.kc.kernel_info())["content"]["language_info"]
        for running, (cell, code) in enumerate(zip(notebook.cells, given["code"], strict=True)):
            if cell.cell_type != "code":
                continue
            _tell(index=running)
            shown, cell.source = cell.source, code
            try:
                client.execute_cell(cell, running, execution_count=client.code_cells_executed + 1)
            except CellExecutionError as error:
                raise TrainerError(f"Cell {cell.execution_count} has raised {error.ename}: {error.evalue}") from None
            except DeadKernelError:
                number = client.code_cells_executed
                raise TrainerError(f"The kernel died in cell {number}. It may have run out of memory.") from None
            except KeyboardInterrupt:
                client.shutdown_kernel = "immediate"
                raise
            finally:
                cell.source = shown
                tell_changes()
                client.set_widgets_metadata()
                _tell(metadata=notebook.metadata)


def _tell(**fields: Any) -> None:
    if link.rank == 0:
        sys.stdout.flush()
        link.tell({"kind": notebooks.KIND, **fields})


def _client(notebook: Any) -> Any:
    from jupyter_client.kernelspec import KernelSpec
    from jupyter_client.manager import AsyncKernelManager
    from nbclient import NotebookClient

    class Client(NotebookClient):
        def output(self, outs: Any, msg: dict[str, Any], *others: Any) -> Any:
            """Put the text in the job's log too."""
            content = msg["content"]
            if msg["msg_type"] == "stream":
                print(content["text"], end="", file=getattr(sys, content["name"]), flush=True)
            elif msg["msg_type"] == "error":
                print(*content["traceback"], sep="\n", file=sys.stderr, flush=True)
            return super().output(outs, msg, *others)

    class Manager(AsyncKernelManager):
        @property
        def kernel_spec(self) -> KernelSpec:
            return KernelSpec(argv=[sys.executable, "-c", _KERNEL, "{connection_file}", file_questions.root, *sys.path])

    # Its sockets are files in a private folder, and no ports.
    place = os.path.join(link.scratch(), f"k{link.rank}")
    manager = Manager(transport="ipc", ip=place, connection_file=f"{place}.json")
    return Client(notebook, km=manager, timeout=None, coalesce_streams=True)


def be_kernel() -> None:
    """Run IPython's kernel, with the rank's view of the project's files and of the notebook's models."""
    from ipykernel.kernelapp import IPKernelApp

    _, connection_file, root, *sys.path[:] = sys.argv
    plan = load(Layout(Path(os.environ[link.FOLDER])).plan, Plan)
    if root:
        project_files.watch(root, Project(**plan.project or {}).on_windows)
    if plan.hub_commits:
        hub_cache.watch(plan.hub_commits)
    sys.argv = ["ipykernel_launcher.py", "-f", connection_file]
    IPKernelApp.launch_instance([*sys.argv[1:], "--HistoryManager.hist_file=:memory:"])
