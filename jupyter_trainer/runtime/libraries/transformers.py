"""Transformers. A Trainer chooses its device and its number of processes when it is made, and again when it arrives."""

import json
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ..imports import when_imported
from ..rank import curves, displays, link
from ..variables.reducing import Outbound, Reduction
from . import Arrival, Library, accelerate, among

_BOOKKEEPING = ("epoch", "_runtime", "_per_second", "total_flos", "_preparation_time")


def _settle(objects: list[Any], arrival: Arrival) -> None:
    all_arguments = among(objects, "transformers.training_args.TrainingArguments")
    moved = {id(each) for each in all_arguments if _choose_device(each)}
    for trainer in among(objects, "transformers.trainer.Trainer"):
        if arrival.has_several_ranks or id(trainer.args) in moved:
            _settle_trainer(trainer, arrival)


def _choose_device(arguments: Any) -> bool:
    """Give the arguments this process's device, and return whether it is new. Their own way resets Accelerators."""
    torch, state = sys.modules["torch"], arguments.distributed_state
    if arguments.use_cpu or state is None or not vars(state):
        return False
    device, count = state.device, int(state.device.type != "cpu")
    if device.type == "cuda" and state.num_processes == 1:
        device, count = torch.device("cuda:0"), torch.cuda.device_count()
    if (arguments.device, arguments.n_gpu) == (device, count):
        return False
    vars(arguments).update(_setup_devices=device, _n_gpu=count)
    return True


def _settle_trainer(trainer: Any, arrival: Arrival) -> None:
    arguments = trainer.args
    if trainer.is_model_parallel:
        arguments._n_gpu = min(1, arguments.n_gpu)
    if not arrival.is_job:
        arguments.fsdp_plugin_args = None
    trainer.model = trainer.model_wrapped = trainer.accelerator.unwrap_model(trainer.model)
    accelerate.unprepare(trainer.accelerator, trainer.model)
    trainer.create_accelerator_and_postprocess()
    # Another batch size has been found by trial, or is for the earlier number of GPUs.
    trainer._train_batch_size = arguments.train_batch_size
    trainer.state.is_local_process_zero = trainer.is_local_process_zero()
    trainer.state.is_world_process_zero = trainer.is_world_process_zero()
    vars(trainer).pop("_eval_dataloaders", None)
    if arrival.is_job and trainer.place_model_on_device:
        trainer._move_model_to_device(trainer.model, arguments.device)
    if type(trainer.optimizer).__name__ == "AcceleratedOptimizer":
        trainer.optimizer = trainer.optimizer.optimizer  # The wrapper has the earlier accelerator's scaler.
    if not trainer.is_world_process_zero():
        # Unlike the text bar, a notebook's table does not ask which rank it is in.
        for table in among(trainer.callback_handler.callbacks, "transformers.utils.notebook.NotebookProgressCallback"):
            trainer.remove_callback(table)


def _reduce_tokenizer(tokenizer: Any, out: Outbound) -> Reduction:
    """Keep two things that the pickle of tokenizers 0.23.3 loses: a flag, and the last bit of a Unigram's scores."""
    state = (tokenizer.__getstate__(), tokenizer.encode_special_tokens)
    return rebuild_tokenizer, (type(tokenizer),), state, None, None, restore_tokenizer


def rebuild_tokenizer(cls: Any) -> Any:
    return cls.__new__(cls, import_module("tokenizers.models").BPE())


def restore_tokenizer(tokenizer: Any, content: tuple[bytes, bool]) -> None:
    state, encodes_special_tokens = content
    tokenizer.__setstate__(state)
    tokenizer.encode_special_tokens = encodes_special_tokens
    if isinstance(tokenizer.model, unigram := import_module("tokenizers.models").Unigram):
        model = json.loads(state)["model"]
        tokenizer.model = unigram(list(map(tuple, model["vocab"])), model["unk_id"], model["byte_fallback"])


def _watch_trainers() -> None:
    when_imported("transformers.trainer_callback", lambda m: curves.report_from(m.CallbackHandler, "on_log", _logged))
    if displays.is_for_kernel and link.rank == 0 and find_spec("IPython"):
        when_imported("transformers.trainer", _show_the_table)


def _logged(handler: Any, arguments: Any, state: Any, control: Any, logs: Any) -> tuple[int, dict[str, Any]]:
    return state.global_step, {name: value for name, value in logs.items() if not name.endswith(_BOOKKEEPING)}


def _show_the_table(module: Any) -> None:
    """Have new Trainers show their table of progress, as in a notebook."""
    module.DEFAULT_PROGRESS_CALLBACK = import_module("transformers.utils.notebook").NotebookProgressCallback


LIBRARY = Library(
    reducers={"tokenizers.Tokenizer": _reduce_tokenizer},
    in_job=_watch_trainers,
    settle=_settle,
    secrets=("HF_TOKEN",),
    secrets_matter_to=("from_pretrained", "push_to_hub"),
)
