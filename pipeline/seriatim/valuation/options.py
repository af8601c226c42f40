"""How a run is carried out. None of it changes the result."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from seriatim.errors import InputError, suggestion


class ClusterOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    workers: int | None = Field(None, ge=1, le=4096)
    """Threads of the cluster that starts in this process; by default, one for each core."""
    scheduler: Any = None
    """An address, or a Dask Client or cluster object, to use instead."""
    max_concurrency: int | None = Field(None, ge=1)
    semaphore: str | None = None
    """A name under which several runs share `max_concurrency`."""
    patience: float = Field(60, gt=0, allow_inf_nan=False)
    """Seconds of silence after which a worker or the scheduler is given up on."""
    progress: bool = True

    @classmethod
    def of(cls, options: dict[str, Any]) -> Self:
        try:
            return cls(**options)
        except ValidationError as error:
            problems = []
            for detail in error.errors():
                name = str(detail["loc"][0]) if detail["loc"] else "options"
                unknown = f"is not an option; {suggestion(name, cls.model_fields)}"
                problems.append(
                    f"{name}: {unknown if detail['type'] == 'extra_forbidden' else detail['msg']}"
                )
            raise InputError(*(problem.replace("Value error, ", "") for problem in problems)) from None

    def for_crew(self) -> dict[str, Any]:
        return self.model_dump(include={"patience", "max_concurrency", "semaphore"})

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.semaphore and not self.max_concurrency:
            raise ValueError("a named semaphore needs max_concurrency, the cap that its runs share")
        if self.scheduler is not None and self.workers:
            raise ValueError("workers sizes the local cluster; with a scheduler, use max_concurrency")
        return self


class Options(ClusterOptions):
    detail: bool = False
    overwrite: bool = False
    chunk_rows: int | None = Field(None, ge=1)
