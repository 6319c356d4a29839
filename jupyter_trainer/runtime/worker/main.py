"""The main function of each instance. Node 0's worker leads, and the others report to it.

For a cold job's next attempt, a worker that has survived runs itself anew, and so begins as one in a new instance does.
"""

import json
import os
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

from .. import system
from ..folder.layout import Layout, from_json, load, write_atomically
from ..folder.plan import Plan, Remote
from ..processes import RUNTIME_ROOT, adopt_orphans, kill_descendants, python_command
from . import packages
from .arguments import WorkerArgs
from .files.workdir import settle_in
from .first import AGAIN, FirstWorker


def main() -> NoReturn:
    args = from_json(sys.argv[1], WorkerArgs)
    args.settle()
    if args.lock is not None:
        system.sign_lock(args.lock)
    if args.is_restarted and _last_exit_code(args).exists():
        sys.exit(int(_last_exit_code(args).read_text()))
    code = _run(args)
    kill_descendants()
    if code == AGAIN:
        system.run_anew(
            [*python_command(sys.executable, RUNTIME_ROOT, "worker"), json.dumps(asdict(args))], args.descriptors
        )
    if args.boot and not args.node:
        with suppress(OSError):  # The disk is full, and the exit code itself says the same.
            write_atomically(_last_exit_code(args), b"%d" % code)
    os._exit(code)


def _last_exit_code(args: WorkerArgs) -> Path:
    """The file that has a worker leave at once, if its backend starts it again."""
    return Layout(Path(args.folder)).exit_code


def _run(args: WorkerArgs) -> int:
    if args.is_batch:
        Path(args.folder).mkdir(parents=True, exist_ok=True)
    layout = Layout(Path(args.storage if args.storage and args.node == 0 else args.folder))
    if args.storage and args.node and not args.is_batch:
        args.cache = None
    if args.boot:
        settle_in(Path(args.boot), layout, Path(args.folder))
    plan = load(layout.plan, Plan)
    if args.lasting_environments and (plan.requirements or plan.is_pool):
        args.environments = packages.lasting_cache(args.lasting_environments) or args.environments
        args.lasting_environments = None
    if args.is_restarted and args.node and not plan.retries:
        write_atomically(_last_exit_code(args), b"0")  # How the job ends is the lead's to say.
    system.hold_interrupts()
    adopt_orphans()
    if args.node:
        from .other import OtherWorker

        return OtherWorker(args, layout, plan).run()
    if plan.is_pool and Remote(**plan.remote or {}).lends:
        from .left_server import serve_left_files

        return serve_left_files(args, layout, plan)
    if plan.is_dealer:
        from ..sweep.dealer import Dealer

        return Dealer(args, layout, plan).run()
    if plan.lane:
        from ..sweep.lane import Lane

        return Lane(args, layout, plan).run()
    if plan.is_holder:
        from .holder import Holder

        return Holder(args, layout, plan).run()
    if plan.is_pool and plan.session:
        from ..session.worker import SessionWorker

        return SessionWorker(args, layout, plan).run()
    return FirstWorker(args, layout, plan).run()
