"""The raw results: a JSON file for each engine, with a row of figures for each case."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

Row = dict[str, Any]

OURS = "nvfuser"
PEERS = "eager", "inductor", "upstream"
FROM_PYTORCH = "backend", "fuse"
ENGINES = "copy", OURS, *PEERS, *FROM_PYTORCH, "latency"


@dataclass
class Run:
    gpu: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    rows: dict[str, Row] = field(default_factory=dict)

    def save(self, folder: Path, engine: str) -> None:
        (folder / f"{engine}.json").write_text(json.dumps(asdict(self), indent=1) + "\n")


@dataclass
class Results:
    runs: dict[str, Run]

    @classmethod
    def load(cls, folder: Path) -> Results:
        paths = {engine: folder / f"{engine}.json" for engine in ENGINES}
        return cls({engine: Run(**json.loads(path.read_text())) for engine, path in paths.items() if path.exists()})

    @property
    def gpu(self) -> str:
        return " and ".join(sorted({run.gpu for run in self.runs.values() if run.gpu}))

    @property
    def setting(self) -> str:
        versions = {name: version for run in self.runs.values() for name, version in run.versions.items()}
        return ", ".join([self.gpu, *(f"{name} {version}" for name, version in versions.items())])

    def rows(self, engine: str) -> dict[str, Row]:
        return self.runs.get(engine, Run()).rows

    def figures(self, engine: str, key: str = "gpu_us") -> dict[str, float]:
        return {name: row[key] for name, row in self.rows(engine).items() if key in row}

    def failures(self, engine: str) -> dict[str, str]:
        return {name: row["failed"] for name, row in self.rows(engine).items() if "failed" in row}

    def ratios(self, engine: str, *references: str, key: str = "gpu_us") -> dict[str, float]:
        """For each case, the figure of `engine` over the least of those of `references`."""
        others = [self.figures(reference, key) for reference in references]
        return {
            name: figure / min(found)
            for name, figure in self.figures(engine, key).items()
            if (found := [other[name] for other in others if name in other])
        }
