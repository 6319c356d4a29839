"""What a backend knows about its GPUs. A count that it cannot know is None, never zero."""

from dataclasses import dataclass, field


@dataclass
class GpuCount:
    """The GPUs that go by one resource name, on a machine or in a quota."""

    resource: str
    total: int | None
    allocated: int | None
    free: int | None


@dataclass
class Device:
    """One GPU of this machine. Memory is in bytes and load in percent."""

    index: int
    model: str
    memory_used: int | None
    memory_total: int | None
    load: int | None
    users: list[str]


@dataclass
class Machine:
    name: str
    address: str = ""
    role: str = ""
    status: str = "Ready"
    gpu_model: str = ""
    pools: list[GpuCount] = field(default_factory=list)
    devices: list[Device] = field(default_factory=list)

    def set_devices(self, devices: list[Device]) -> None:
        """Give it those NVIDIA GPUs, and count as allocated each that has a user."""
        total, busy = len(devices), sum(bool(device.users) for device in devices)
        self.devices, self.pools = devices, [GpuCount("nvidia.com/gpu", total, busy, total - busy)]
        self.gpu_model = ", ".join(dict.fromkeys(device.model for device in devices))


@dataclass
class Capacity:
    place: str
    machines: list[Machine] | None
    notes: list[str] = field(default_factory=list)
    """Why something is unknown, or why there is no GPU."""
    quotas: list[GpuCount] = field(default_factory=list)
    own_use: int | None = None
    """The GPUs that the pods of the user's namespace hold."""
