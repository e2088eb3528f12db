"""What was measured of one call. Times are in milliseconds, and bandwidths in 10^9 bytes a second."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class KernelProfile:
    """One kernel, or one call of torch's, whose `scheduler` is "expr_eval"."""

    name: str = ""
    segment_id: int = 0
    device: int = -1
    stream: int = 0
    correlation_id: int = 0
    compile_time_ms: float = 0.0
    time_ms: float = 0.0
    effective_bandwidth_gbs: float = 0.0
    percentage_peak_bandwidth: float = 0.0
    grid_str: str = ""
    block_str: str = ""
    cluster_str: str = ""
    shared_mem_str: str = ""
    registers: int = 0
    input_bytes: int = 0
    output_bytes: int = 0
    scheduler: str = ""


@dataclass
class FusionProfile:
    """One call of a fusion. `str()` gives a table, which with `verbose` has each launch too."""

    verbose: bool = False
    fusion_id: int = -1
    segments: int = 0
    cuda_evt_time_ms: float = 0.0
    host_time_ms: float = 0.0
    compile_time_ms: float = 0.0
    kernel_time_ms: float = 0.0
    effective_bandwidth_gbs: float = 0.0
    percentage_peak_bandwith: float = 0.0  # upstream's spelling
    input_bytes: int = 0
    output_bytes: int = 0
    kernel_profiles: list[KernelProfile] = field(default_factory=list)

    def __str__(self) -> str:
        heading = (
            f"fusion {self.fusion_id}: {self.kernel_time_ms:.4f} ms in kernels, "
            f"{self.effective_bandwidth_gbs:.0f} GB/s ({self.percentage_peak_bandwith:.0f}% of peak); "
            f"{self.cuda_evt_time_ms:.4f} ms from first to last; "
            f"{self.host_time_ms:.3f} ms on the host, {self.compile_time_ms:.3f} of them compiling"
        )
        rows = [_cells(each, self.verbose) for each in self.kernel_profiles]
        if not rows:
            return heading
        table = [list(rows[0]), *(list(row.values()) for row in rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join([heading, *("  ".join([*map(str.rjust, line[:-1], widths), line[-1]]) for line in table)])


def _cells(kernel: KernelProfile, is_verbose: bool) -> dict[str, str]:
    speed = {
        "step": str(kernel.segment_id),
        "ms": f"{kernel.time_ms:.4f}",
        "GB/s": f"{kernel.effective_bandwidth_gbs:.0f}",
        "% peak": f"{kernel.percentage_peak_bandwidth:.0f}",
        "MB in": f"{kernel.input_bytes / 1e6:.3f}",
        "MB out": f"{kernel.output_bytes / 1e6:.3f}",
    }
    launch = {
        "grid": kernel.grid_str,
        "block": kernel.block_str,
        "cluster": kernel.cluster_str,
        "shared": kernel.shared_mem_str,
        "registers": str(kernel.registers),
        "compile ms": f"{kernel.compile_time_ms:.0f}",
        "scheduler": kernel.scheduler,
    }
    return speed | (launch if is_verbose else {}) | {"name": kernel.name}
