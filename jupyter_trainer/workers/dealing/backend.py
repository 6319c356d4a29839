"""A trial's backend, as its supervisor sees it. Starting and replacing instances is left to the deal's watcher."""

from ...backends import Observation
from ...errors import TrainerError
from ...jobs.folder import JobFolder
from ...runtime.protocol.wire import Channel
from ...runtime.sweep import requests
from ..reuse import ReusingBackend
from .deal import Deal, deal_of

WAITING = "Waiting for its turn in the sweep"


class TrialBackend(ReusingBackend):
    @property
    def has_storage(self) -> bool:
        """The dealer keeps the checkpoints for another attempt."""
        return True

    def worker_of(self, folder: JobFolder) -> Deal:
        if not ((deal := deal_of(folder)) and deal.exists):
            raise ConnectionError("the sweep's instances have been removed")
        return deal

    def start(self, folder: JobFolder, secrets: dict[str, str]) -> None:
        raise TrainerError("A trial is started by its sweep's dealer.")

    def open_job(self, folder: JobFolder, *, brings_job: bool) -> Channel:
        return super().open_job(folder, brings_job=False)

    def inspect(self, folder: JobFolder) -> Observation:
        if not ((deal := deal_of(folder)) and deal.exists):
            return Observation(is_over=True, is_permanent=True, failure="Its sweep's instances have been removed.")
        found = deal.ask(requests.FindTrial(folder.record.id)) if deal.sent.exists() else {}
        if not found.get("has_begun"):
            return Observation(is_queued=True, waiting=WAITING)
        return Observation(is_up=True, gpus=self.spec.total_gpus, failure=deal.loss_of(found["last_lane"]))

    def remove(self, folder: JobFolder) -> None:
        if not ((deal := deal_of(folder)) and deal.exists):
            return
        try:
            if deal.sent.exists() and not deal.no_dealer.exists():
                deal.ask(requests.DropTrials([folder.record.id]))
        except (OSError, TrainerError):
            if not (folder.state().status.is_final or deal.is_done(but=folder)):
                raise
        deal.end_if_done(but=folder)
        if self.layout.shares_files and folder.state().lost_node is not None:
            self._inner.remove(folder)
