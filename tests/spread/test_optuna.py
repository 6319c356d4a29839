"""One Optuna study over several ranks."""

import pytest

from tests.spread.test_scatter_and_gather import two_nodes
from tests.support import tiers
from tests.support.kernel import eventually

pytestmark = tiers.marks_for("optuna")

STUDY = """
import optuna, os, time
from jupyter_trainer import this_job
optuna.logging.set_verbosity(optuna.logging.ERROR)
def objective(trial):
    x = trial.suggest_float("x", -10, 10)
    trial.set_user_attr("rank", this_job.rank)
    trial.set_user_attr("seen", len(study.trials))
    while len({each.user_attrs.get("rank") for each in study.trials} - {None}) < together: time.sleep(0.01)
    for step in range(3):
        trial.report((x - 2) ** 2 + 3 - step, step)
        if trial.should_prune(): raise optuna.TrialPruned
    return (x - 2) ** 2
together = 1
def new(**options): return optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0), **options)
study = alias = new()
def states(): return sorted({trial.state.name for trial in study.trials})
def ranks(): return sorted({trial.user_attrs["rank"] for trial in study.trials})
"""


@pytest.mark.backends("local", "folders")
@pytest.mark.ci_on("local")
@pytest.mark.parametrize("options", ["--nproc 3", "--nodes 3 --session s"])
def test_ranks_run_one_study(kernel, options):
    kernel.run(STUDY + "together = 3; ended = []; study.enqueue_trial({'x': 5})")
    code = "study.optimize(objective, n_trials=40, callbacks=[lambda _, trial: ended.append(trial.number)])"
    kernel.run(f"%%train {options} --as job --gather bests\n{code}\nbests = [(len(study.trials), study.best_value)]")
    assert kernel.value("[len(alias.trials), sorted(ended), ranks()]") == [40, list(range(40)), [0, 1, 2]]
    assert kernel.value("[len({trial.params['x'] for trial in study.trials}), study.trials[0].params]") == [
        40,
        {"x": 5},
    ]
    assert kernel.value("all(trial.user_attrs['seen'] > trial.number for trial in study.trials)")
    assert kernel.value("{t.user_attrs['rank'] for t in study.trials if t.state.name == 'PRUNED'} > {0}")
    assert kernel.value("bests == [(40, study.best_value)] * 3")
    assert kernel.value("sorted(record['trial'] for record in job.metrics())") == list(range(40))
    kernel.run("together = 1; study.optimize(objective, n_trials=2)")
    kernel.run(
        f"%%train {options} --gather counts\nfor _ in 'ab': study.optimize(objective, n_trials=3, n_jobs=2)\n"
        "counts = [len(study.trials)]"
    )
    assert kernel.value("[len(study.trials), counts, states()]") == [48, [48] * 3, ["COMPLETE", "PRUNED"]]


@pytest.mark.thorough
@pytest.mark.timeout(400)
@pytest.mark.backends("kubernetes", "ssh")
@pytest.mark.parametrize("session", ["none", "s"])
def test_two_real_nodes_run_one_study(kernel, backend, session):
    kernel.run(STUDY + "together = 2")
    kernel.run(f"%%train {two_nodes(backend)} --session {session}\nstudy.optimize(objective, n_trials=40)")
    assert kernel.value("[len(alias.trials), ranks(), states()]") == [40, [0, 1], ["COMPLETE", "PRUNED"]]


@pytest.mark.thorough
@pytest.mark.backends("folders", "docker")
def test_study_in_a_database_on_two_nodes(kernel):
    kernel.run(STUDY + "together = 2; study = new(storage='sqlite:///study.db', study_name='a')")
    kernel.run("%%train --nodes 2 --gather counts\nstudy.optimize(objective, n_trials=8); counts = [len(study.trials)]")
    assert kernel.value("[len(study.trials), counts, ranks()]") == [8, [8, 8], [0, 1]]
    assert kernel.value("len(optuna.load_study(study_name='a', storage='sqlite:///study.db').trials)") == 8


@pytest.mark.parametrize("session", ["none", "s"])
def test_study_has_its_trials_after_an_interrupt(kernel, session, tmp_path):
    kernel.run(
        f"{STUDY}def slow(trial):\n    if trial.number < 6: return objective(trial)\n"
        f"    open(f'{tmp_path}/at-{{trial.number}}', 'w'); time.sleep(60)"
    )
    kernel.start(f"%%train --nproc 2 --session {session}\nstudy.optimize(slow, n_trials=40)")
    eventually(lambda: len(list(tmp_path.glob("at-*"))) == 2)
    kernel.interrupt()
    assert kernel.finish().error[0] == "KeyboardInterrupt"
    assert kernel.value("[trial.state.name == 'FAIL' for trial in study.trials]") == [False] * 6 + [True] * 2


def test_errors_and_stops_in_another_rank_act_on_the_whole_study(kernel):
    kernel.run(
        f"{STUDY}together = 2\nclass Odd(Exception): pass\n"
        "def doing(action): return lambda trial: (objective(trial), this_job.rank and action(trial))[0]\n"
        "def fail(trial): raise Odd('in another rank')"
    )
    line = "%%train --nproc 2 --session s\n"
    kernel.run(line + "study.optimize(doing(fail), n_trials=4, catch=Odd)")
    assert kernel.value("[(t.state.name == 'FAIL') == (t.user_attrs['rank'] == 1) for t in study.trials]") == [True] * 4
    kernel.run("study = new(pruner=optuna.pruners.NopPruner())")
    assert kernel.attempt(line + "study.optimize(doing(fail))").error == ("Odd", "in another rank")
    assert kernel.value("states()") == ["COMPLETE", "FAIL"]
    kernel.run("study = new(pruner=optuna.pruners.NopPruner())")
    kernel.run(line + "study.optimize(doing(lambda trial: trial.study.stop()))")
    assert kernel.value("[states(), ranks()]") == [["COMPLETE"], [0, 1]]
    kernel.run("study = new()")
    assert kernel.attempt("%%train --nproc 2\nstudy.optimize(doing(lambda trial: os._exit(3)))").error


def test_late_rank_does_not_search_again(kernel):
    kernel.run(STUDY)
    wait = "while this_job.rank and not os.path.exists('done'): time.sleep(0.01)"
    cell = kernel.run(
        f"%%train --nproc 2\n{wait}\nstudy.optimize(objective, n_trials=5); open('done', 'w'); print(ranks())"
    )
    assert cell.stdout.count("[0]\n") == 2


ALONE = {
    "study = new(); study.optimize(objective, n_trials=3)": [[0] * 3, [1] * 3],
    "if this_job.rank: study.optimize(objective, n_trials=3)": [[], [1] * 3],
    "if not this_job.rank: study.optimize(objective, n_trials=3)": [[0] * 3, []],
    "study = studies[this_job.rank]; study.optimize(objective, n_trials=3)": [[0] * 3, [1] * 3],
    "import torch; torch.distributed.init_process_group('gloo'); study.optimize(objective, 3)": [[0] * 3, [1] * 3],
}


def test_optuna_is_left_alone_in_other_cases(kernel):
    for code, expected in ALONE.items():
        kernel.run(STUDY + "studies = [new(), new()]")
        kernel.run(f"%%train --nproc 2 --gather own\n{code}\nown = [[t.user_attrs['rank'] for t in study.trials]]")
        assert kernel.value("own") == expected, code
