"""An enum of upstream's that the core has no use for."""

from enum import Enum

CommunicatorBackend = Enum("CommunicatorBackend", "nccl ucc cuda")
