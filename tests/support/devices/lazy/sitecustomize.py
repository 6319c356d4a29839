"""Switches on PyTorch's `lazy` device, which computes on the CPU and, like XLA's, has no memory to point at."""

import types

import torch
import torch._lazy.ts_backend as backend

backend.init()
torch.lazy = types.SimpleNamespace(is_available=lambda: True, device_count=lambda: 2)
