"""Define the experiment file's [workload] table. docs/workloads.md describes each key."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rrlab.config.base import RelativePath, Settings

Count = Annotated[int, Field(ge=1, le=1_000_000)]


class BenchmarkConfig(Settings):
    """A sample of a public benchmark, read from `file` or else downloaded."""

    name: Literal["mmlu_pro", "gsm8k", "truthfulqa", "gpqa", "global_mmlu"]
    count: Count | None = None
    file: RelativePath | None = None
    subset: str | None = None
    max_tokens: Count | None = None


class ShapeConfig(Settings):
    """Requests of a fixed length. `prompt`, `output` and `prefix` are token counts."""

    task: str
    count: Count
    prompt: Count
    output: Count
    prefix: int = Field(default=0, ge=0)


class WorkloadConfig(Settings):
    """The sources of an experiment's requests."""

    file: RelativePath | None = None
    max_tokens: Count | None = None
    columns: dict[str, str] = {}
    generate: Count | None = None
    benchmarks: list[BenchmarkConfig] = []
    shapes: list[ShapeConfig] = []
    lengths: RelativePath | None = None
    limit: Count | None = None
    scorer: str = "contains"
    seed: int = 0

    @model_validator(mode="after")
    def _require_source(self) -> Self:
        if not (self.file or self.generate or self.benchmarks or self.shapes or self.lengths):
            raise ValueError("give either `file`, `generate`, `benchmarks`, `shapes` or `lengths`, or several")
        return self

    @property
    def input_paths(self) -> list[Path]:
        """The files that the requests are read from."""
        paths = [self.file, *(benchmark.file for benchmark in self.benchmarks), self.lengths]
        return [path for path in paths if path]
