"""Puts together all that we know of PyTorch."""

from ...variables import cut_graphs, tensors
from .. import Library
from . import compiler, fsdp, generators, objects, precision, scripted, sharding
from .settings import SETTINGS

LIBRARY = Library(
    settings=SETTINGS,
    reducers={
        sharding.DTENSOR: sharding.reduce_tensor,
        "torch.nn.Parameter": fsdp.refuse_flattened,
        "torch.Tensor": cut_graphs.reduce_tensor,
        "torch.UntypedStorage": tensors.reduce_storage,
        "torch.TypedStorage": tensors.reduce_storage,
        "torch.device": tensors.reduce_device,
        "torch.Generator": generators.reduce_generator,
        precision.SCALER: precision.reduce_scaler,
        "torch.optim.Optimizer": objects.reduce_optimizer,
        "torch.utils.data.DataLoader": objects.reduce_loader,
        "torch.nn.parallel.DistributedDataParallel": objects.reduce_wrapper,
        "torch.distributed.fsdp.FullyShardedDataParallel": objects.reduce_wrapper,
        "torch._dynamo.eval_frame.OptimizedModule": compiler.reduce_module,
        "torch.jit.ScriptModule": scripted.reduce_module,
        "torch.jit.ScriptFunction": scripted.reduce_function,
        "torch.utils.tensorboard.writer.SummaryWriter": objects.reduce_writer,
        "torch.nn.Module": objects.reduce_module,
        "types.FunctionType": compiler.reduce_function,
    },
    in_job=precision.note_arguments,
    settle=precision.settle,
    before_exit=compiler.dismiss_workers,
)
