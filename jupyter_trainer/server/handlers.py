"""The routes. Each needs Jupyter's login and its authorizer's leave, and finds jobs and sessions only by name."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from tornado.web import authenticated

from .. import console
from ..client import comparison, warm
from ..client.debugging import shared_session
from ..client.job import Job
from ..client.registry import discover
from ..errors import JobNotFoundError, OptionError, TrainerError
from ..frontend import comparisons, file_lists, prompts, tables
from ..frontend.views import JobView
from ..jobs import home, json_types
from ..runtime import limits
from ..runtime.status import Status
from ..sessions import ending, upkeep
from . import gpu_sources
from .job_index import JobIndex

# Its own, so that a cluster that does not answer never holds up Jupyter's file browser.
_workers = ThreadPoolExecutor(16, "jupyter-trainer")
# Listing and fetching a job's files can take minutes, and must not hold up the other routes.
_file_workers = ThreadPoolExecutor(8, "jupyter-trainer-files")
_executes: Callable[[Callable[..., Any]], Callable[..., Any]] = authorized(action="execute")
_reads: Callable[[Callable[..., Any]], Callable[..., Any]] = authorized(action="read")


class _Handler(APIHandler):
    auth_resource = "jupyter_trainer"
    workers = _workers

    def initialize(self, job_index: JobIndex) -> None:
        self.job_index = job_index

    def view(self, name: str) -> JobView:
        return self.job_index.view(name, self.get_query_argument("id", None))

    def text_of(self, field: str) -> str:
        """Return a field of the request's JSON body."""
        with suppress(ValueError, TypeError, KeyError):  # The error below covers these.
            if isinstance(text := json.loads(self.request.body)[field], str):
                return text
        raise OptionError(f"The body needs a text as its `{field}`.")

    async def reply(self, work: Callable[[], Any]) -> None:
        def quietly() -> str:
            with console.collected():
                return json.dumps(work() or {})

        try:
            body = await asyncio.get_running_loop().run_in_executor(self.workers, quietly)
        except TrainerError as error:
            is_missing, is_wrong = isinstance(error, JobNotFoundError), isinstance(error, OptionError)
            self.set_status(404 if is_missing else 400 if is_wrong else 409)
            body = json.dumps({"message": str(error)})
        await self.finish(body)


class Jobs(_Handler):
    @authenticated
    @authorized
    async def get(self) -> None:
        await self.reply(self._listing)

    def _listing(self) -> dict[str, Any]:
        sessions = upkeep.listing(asks_backends=False)
        return {"jobs": self.job_index.summaries(), "warm": warm.idle(), "sessions": sessions}


class EndSession(_Handler):
    @authenticated
    @authorized
    async def post(self, name: str) -> None:
        await self.reply(lambda: {"text": ending.end(name, discard=self.get_query_argument("discard", "") == "true")})


class Warm(_Handler):
    @authenticated
    @authorized
    async def delete(self) -> None:
        await self.reply(lambda: {"count": warm.end_idle()})


class Discovery(_Handler):
    @authenticated
    @authorized
    async def post(self) -> None:
        """Look on the cluster for the user's jobs from other machines."""
        await self.reply(lambda: discover({}))


class OneJob(_Handler):
    @authenticated
    @authorized
    async def get(self, name: str) -> None:
        await self.reply(lambda: self.view(name).facts())

    @authenticated
    @authorized
    async def delete(self, name: str) -> None:
        await self.reply(lambda: self.view(name).job.delete())


class Log(_Handler):
    @authenticated
    @authorized
    async def get(self, name: str) -> None:
        instance, search = self.get_query_argument("instance", "all"), self.get_query_argument("search", "", False)
        await self.reply(lambda: self.view(name).log(instance, search, self._until()))

    def _until(self) -> int | None:
        text = self.get_query_argument("until", "")
        if text and not (text.isascii() and text.isdigit() and len(text) < 16):
            raise OptionError("`until` needs the number of a line.")
        return int(text) if text else None


class Files(_Handler):
    workers = _file_workers

    @authenticated
    @authorized
    async def get(self, name: str) -> None:
        search = self.get_query_argument("search", "", False)
        await self.reply(lambda: file_lists.page(self.view(name).job, search))

    @authenticated
    @authorized
    async def post(self, name: str) -> None:
        """Fetch the file that the body names. The job must have written it."""
        await self.reply(lambda: file_lists.fetch(self.view(name).job, self._path()))

    def _path(self) -> str:
        if path := self.text_of("path"):
            return path
        raise OptionError("The body needs the `path` of a file that the job has written.")


class Stop(_Handler):
    @authenticated
    @authorized
    async def post(self, name: str) -> None:
        await self.reply(lambda: self.view(name).job.stop())


class Rerun(_Handler):
    @authenticated
    @_executes
    async def post(self, name: str) -> None:
        await self.reply(lambda: tables.summary(self.view(name).job.rerun()))


class Continue(_Handler):
    @authenticated
    @authorized
    async def post(self, name: str) -> None:
        await self.reply(lambda: self.view(name).job.resume())


class Answer(_Handler):
    @authenticated
    @_executes  # pdb runs what it is given.
    async def post(self, name: str) -> None:
        """Answer the prompt whose `ticket` the body has, with its `text`."""
        await self.reply(lambda: prompts.answer(self.view(name).job, self.text_of("ticket"), self.text_of("text")))


class Debug(_Handler):
    @authenticated
    @_executes
    async def post(self, name: str) -> None:
        await self.reply(lambda: shared_session.facts_of(self.started(name)))

    def started(self, name: str) -> Job:
        job = self.view(name).job
        if job.status is Status.CREATED:
            raise TrainerError(f"Job {name} has not started yet. Try again when it runs.")
        return job


class LaunchJson(Debug):
    @authenticated
    @_executes
    async def post(self, name: str) -> None:
        await self.reply(lambda: {"path": str(shared_session.add_to_vscode(self.started(name)))})


class TensorBoard(_Handler):
    @authenticated
    @_executes
    async def post(self) -> None:
        await self.reply(self._serve)

    def _serve(self) -> dict[str, Any]:
        names = self.get_query_arguments("job")
        if not names:
            raise OptionError("Name at least one `job`.")
        first, *others = (self.job_index.view(name).job for name in names)
        return {"port": first.tensorboard(*others).port}


class _SeveralJobs(_Handler):
    """The body lists the jobs, as a sweep has too many for an address."""

    def references(self) -> list[tuple[str, str]]:
        try:
            return [(str(job["name"]), str(job["id"])) for job in json.loads(self.request.body)[: limits.TRIALS]]
        except (ValueError, TypeError, KeyError):
            raise OptionError("The body needs a list of jobs, each with its `name` and `id`.") from None


class Comparison(_SeveralJobs):
    @authenticated
    @_reads
    async def post(self) -> None:
        await self.reply(lambda: comparisons.facts_of(self.job_index.runs(self.references())))


class Values(_SeveralJobs):
    @authenticated
    @_reads
    async def post(self) -> None:
        await self.reply(lambda: {"runs": self.job_index.values(self.references())})


class Difference(_SeveralJobs):
    @authenticated
    @_reads
    async def post(self) -> None:
        await self.reply(self._difference)

    def _difference(self) -> json_types.Difference:
        references = self.references()
        if len(references) != 2:
            raise OptionError(f"The body needs two jobs, and has {len(references)}.")
        return comparison.difference(*(home.exactly(name, job_id) for name, job_id in references))


class Gpus(_Handler):
    @authenticated
    @authorized
    async def get(self) -> None:
        await self.reply(lambda: {"places": gpu_sources.gpus()})


class Proxy(_Handler):
    @authenticated
    @authorized
    async def get(self) -> None:
        """Whether `proxy/PORT/` leads to this machine's loopback."""
        extension = self.serverapp and self.serverapp.extension_manager.extensions.get("jupyter_server_proxy")
        await self.reply(lambda: {"is_there": bool(extension and extension.enabled)})


_JOB = "jobs/([a-z0-9-]+)"
ROUTES = {
    "jobs": Jobs,
    "warm": Warm,
    r"sessions/([-\w.]+)/end": EndSession,
    "discovery": Discovery,
    _JOB: OneJob,
    f"{_JOB}/log": Log,
    f"{_JOB}/files": Files,
    f"{_JOB}/stop": Stop,
    f"{_JOB}/rerun": Rerun,
    f"{_JOB}/answer": Answer,
    f"{_JOB}/continue": Continue,
    f"{_JOB}/debug": Debug,
    f"{_JOB}/vscode": LaunchJson,
    "tensorboard": TensorBoard,
    "comparison": Comparison,
    "values": Values,
    "difference": Difference,
    "gpus": Gpus,
    "proxy": Proxy,
}
