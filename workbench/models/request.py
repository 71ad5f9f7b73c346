"""What a caller asks of a worker that compares a model. Nothing here imports torch."""

from dataclasses import dataclass

from workbench.candidates.snapshot import Snapshot


@dataclass(frozen=True)
class ModelRequest:
    name: str
    saved: str | bytes | None  # A model object: its file, or for a cluster the file's bytes.
    selection: tuple[str, ...]
    swaps: dict[str, Snapshot]
    enforce_eager: bool
    dtype: str | None
    prompt: str | None
    image: bytes | None
    inputs: Snapshot | None
    new_tokens: int
    trust_remote_code: bool
