"""The enums of features that the core has no use for yet."""

from enum import Enum

CommunicatorBackend = Enum("CommunicatorBackend", "nccl ucc cuda")
