"""What can be told about a job's use of GPUs before it starts."""

from ... import console
from ...capture.inputs import device_choices
from ...capture.inputs.payload import Payload
from ...options.spec import JobSpec


def review(spec: JobSpec, payload: Payload) -> str:
    """Warn of what is plain already. Returns what the job is to advise if it leaves its GPUs idle, if anything."""
    if spec.processes_per_node > 1:
        for name in device_choices.names_of_one_gpu(payload):
            console.warn(
                f'{name} is the text "{payload.values[name]}", so every rank would use that GPU. '
                'Make it "cuda", which in a job is the rank\'s own.'
            )
    if not spec.gpus:
        return ""
    choices = " and ".join(device_choices.choices_of_the_cpu(payload))
    advice = f"{choices}, as chosen in the notebook. Choose the device inside the cell, or drop --gpus."
    if choices and not device_choices.may_reach_a_gpu(payload):
        console.warn(f"The job would hold GPUs and not use them: {advice}")
        return ""
    if device_choices.starts_programs(payload) or not spec.gpu_resource.startswith("nvidia.com/"):
        return ""  # A rank can tell only of its own process, and of NVIDIA's driver.
    return advice if choices else "Move the model and its data to the GPU in the cell, or drop --gpus."
