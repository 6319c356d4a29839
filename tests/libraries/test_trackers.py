"""The notebook's trackers and logs get what a job writes to them. All of them work offline."""

import pytest

from tests.libraries.test_libraries import OFFLINE
from tests.support.tiers import marks_for, needs

pytestmark = pytest.mark.timeout(300)
MLFLOW = "mlflow sqlalchemy alembic"
WANDB = """
import wandb, numpy as np
run = wandb.init(config={"lr": 0.1}, settings=wandb.Settings(silent=True))
run.log({"loss": 3})
"""


def on_both(packages):
    """A local job, and a remote one, which CI has time for."""
    remote = pytest.param("folders", marks=[pytest.mark.folders, *marks_for(packages)])
    return pytest.mark.parametrize(
        "backend", [pytest.param("local", marks=marks_for(packages, "thorough")), remote], indirect=True
    )


def waiting_and_pulled(kernel, code):
    """Run the code with `step` at 1 in a waiting cell, and at 2 in the background. That is pulled twice."""
    cells = [kernel.run(f"%%train\nstep = 1\n{code}")]
    cells.append(kernel.run(f"%%train --background --as job\nstep = 2\n{code}"))
    cells.append(kernel.run("job.wait(); job.pull(); job.pull();"))
    assert not [cell.warnings + cell.stderr for cell in cells if cell.warnings or "could not be carried" in cell.stderr]


@on_both(MLFLOW)
def test_active_mlflow_run_gets_the_jobs_metrics_and_artifacts(new_kernel, backend):
    kernel = new_kernel(**OFFLINE)
    kernel.run(
        "import mlflow; mlflow.set_tracking_uri('sqlite:///track.db'); mlflow.set_experiment('tuning')\n"
        "run = mlflow.start_run(); client, run_id = mlflow.MlflowClient(), run.info.run_id"
    )
    waiting_and_pulled(kernel, "mlflow.log_metric('loss', 1 / step, step); mlflow.log_text('a', f'note-{step}.txt')")
    assert kernel.value("[mlflow.active_run().info.run_id == run_id, client.get_run(run_id).info.status]") == [
        True,
        "RUNNING",
    ]
    kernel.run("mlflow.log_metric('loss', 0.25, 3); mlflow.end_run()")
    assert kernel.value("[each.value for each in client.get_metric_history(run_id, 'loss')]") == [1, 0.5, 0.25]
    assert kernel.value("[each.path for each in client.list_artifacts(run_id)]") == ["note-1.txt", "note-2.txt"]
    assert not kernel.run("%%train\nwith mlflow.start_run() as own: mlflow.log_param('lr', 1)").warnings
    assert kernel.value("[each.data.params for each in mlflow.search_runs(output_format='list')]") == [{"lr": "1"}, {}]


@needs(MLFLOW, "thorough")
@pytest.mark.backends("folders")
def test_mlflow_run_that_the_notebook_logs_to_meanwhile_loses_nothing_in_silence(new_kernel):
    kernel = new_kernel(**OFFLINE)
    kernel.run("import mlflow; mlflow.set_tracking_uri('sqlite:///track.db'); run = mlflow.start_run()")
    kernel.run("%%train --background --as job --name far\nmlflow.log_metric('loss', 1)")
    cell = kernel.run("mlflow.log_metric('own', 2); job.wait(); job.pull();")
    assert "track.db has changed here since the job was sent, so the job's is track.far.db" in cell.warnings
    assert kernel.value("mlflow.MlflowClient('sqlite:///track.far.db').get_run(run.info.run_id).data.metrics") == {
        "loss": 1
    }


@on_both("wandb")
def test_active_wandb_run_gets_the_jobs_metrics_once(new_kernel, backend):
    kernel = new_kernel(**OFFLINE)
    kernel.run(WANDB)
    waiting_and_pulled(
        kernel,
        "wandb.log({'loss': wandb.config.lr / step, 'picture': wandb.Image(np.zeros((2, 2), 'uint8'))})\n"
        "run.summary['best'] = step; run.config[f'stage{step}'] = run.step",
    )
    assert kernel.value("[run is wandb.run, run.step, run.summary['loss'], run.summary['best']]") == [True, 3, 0.05, 2]
    assert kernel.value("run.config.as_dict()") == {"lr": 0.1, "stage1": 2, "stage2": 3}
    assert kernel.value("__import__('os').path.exists(f'{run.dir}/{run.summary[\"picture\"][\"path\"]}')")
    assert "W&B's save() does not reach" in kernel.run("%%train\nrun.save('*.txt'); run.finish()").said()
    assert kernel.value("wandb.run is None")


@needs("wandb", "thorough")
def test_session_logs_to_each_wandb_run_in_turn_and_names_its_own(new_kernel):
    kernel = new_kernel(**OFFLINE)
    for loss in (1, 2):
        kernel.run(WANDB)
        assert not kernel.run(f"%%train --session s\nwandb.log({{'loss': {loss}}})").warnings
        assert kernel.value("wandb.run.summary['loss']") == loss
    assert "is not active in the notebook" in kernel.run("%%train --session s\nwandb.init();").said()


@needs("wandb", "thorough")
def test_wandb_run_that_has_ended_here_is_named_and_the_advice_works(new_kernel):
    kernel = new_kernel(**OFFLINE)
    kernel.run(WANDB)
    kernel.run("%%train --background --as job\nwandb.log({'loss': 1})")
    warnings = kernel.run("run.finish(); job.wait(); job.pull();").warnings
    assert (advice := f'wandb.init(id="{kernel.value("run.id")}", resume="allow")') in warnings
    assert not kernel.run(f"{advice}; job.pull();").warnings
    assert kernel.value("wandb.summary['loss']") == 1
    cell = kernel.run("%%train\nown = wandb.init(); own.log({'loss': 2}); own.finish()")
    assert not cell.warnings


@pytest.mark.slow
@pytest.mark.backends("local", "folders")
@pytest.mark.ci_on("local")
def test_summary_writer_goes_on_in_the_job_and_after_it(kernel):
    kernel.run(
        "from torch.utils.tensorboard import SummaryWriter\n"
        "from tensorboard.backend.event_processing.event_accumulator import EventAccumulator\n"
        "steps = lambda folder: sorted(each.step for each in EventAccumulator(folder).Reload().Scalars('loss'))\n"
        "writer = SummaryWriter('runs/a'); writer.add_scalar('loss', 1, 0)"
    )
    waiting_and_pulled(kernel, "writer.add_scalar('loss', 1, step)")
    assert not kernel.run("%%train\nown = SummaryWriter('runs/b'); own.add_scalar('loss', 1, 0)").warnings
    kernel.run("for each in (writer, own): each.add_scalar('loss', 1, 3); each.close()")
    assert kernel.value("[steps('runs/a'), steps('runs/b')]") == [[0, 1, 2, 3], [0, 3]]


@pytest.mark.slow
@pytest.mark.backends("local", "folders")
def test_log_file_gets_the_jobs_lines_once_and_in_order(new_kernel, folder):
    kernel = new_kernel()
    kernel.run(
        "import logging\n"
        "logging.basicConfig(filename='train.log', filemode='w', level='INFO', format='> %(message)s')\n"
        "log = logging.getLogger('run'); log.info('before')"
    )
    waiting_and_pulled(kernel, "log.info('step %d', step); log.debug('hidden')")
    kernel.run("%%train\nlog.addHandler(logging.FileHandler('own.log')); log.info('both')")
    kernel.run("log.info('after')")
    assert (folder / "train.log").read_text() == "> before\n> step 1\n> step 2\n> both\n> after\n"
    assert (folder / "own.log").read_text() == "both\nafter\n"


@needs("mlflow", "thorough")
@pytest.mark.backends("folders")
def test_credential_stays_here_and_is_named_and_the_advice_works(new_kernel, home):
    kernel = new_kernel(MLFLOW_TRACKING_TOKEN="t0ken-of-the-test", **OFFLINE)
    code = "import mlflow, os; print(len(os.environ.get('MLFLOW_TRACKING_' + 'TOKEN', '')))"
    cell = kernel.run(f"%%train\n{code}")
    assert (cell.stdout, "give --secret-env MLFLOW_TRACKING_TOKEN" in cell.said()) == ("0\n", True)
    cell = kernel.run(f"%%train --secret-env MLFLOW_TRACKING_TOKEN\n{code}")
    assert (cell.stdout, "Credentials" in cell.said()) == ("17\n", False)
    assert not [path for path in home.rglob("*") if path.is_file() and b"t0ken-of-the-test" in path.read_bytes()]
    refused = "raise mlflow.MlflowException('API request failed with error code 401')"
    assert "give --secret-env MLFLOW_TRACKING_TOKEN" in kernel.attempt(f"%%train\n{refused}").traceback
