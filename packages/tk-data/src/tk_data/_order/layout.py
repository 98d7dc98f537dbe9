"""How a global batch is split among ranks and micro-batches."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """How a global batch is cut into pieces: one for each rank, or one for each micro-batch."""

    batch_size: int
    micro_batch_size: int | None
    pad: bool
    drop_last: bool
    rank: int
    world_size: int

    def __post_init__(self) -> None:
        size, micro, ranks = self.batch_size, self.micro_batch_size, self.world_size
        if micro and size % micro:
            raise ValueError(
                f"micro_batch_size={micro} does not divide global_batch_size={size}; "
                "use one that does."
            )
        if self.pieces < ranks:
            raise ValueError(
                f"global_batch_size={size} makes {self.pieces} micro-batches of {micro}, too few "
                f"for {ranks} ranks; use a smaller micro_batch_size, or fewer ranks."
            )
        if self.pad and size % self.pieces:
            raise ValueError(
                f"global_batch_size={size} does not split evenly over {ranks} ranks; "
                f"use a multiple of {ranks}, or pad=False for uneven shares."
            )

    @property
    def pieces(self) -> int:
        micro = self.micro_batch_size
        return self.batch_size // micro if micro else self.world_size

    @property
    def first_piece(self) -> int:
        return self.rank * self.pieces // self.world_size

    def own_pieces(self, samples: int) -> list[tuple[int, int]]:
        """Return the start and stop of this rank's pieces of a global batch, but no empty ones."""
        size, larger = divmod(samples, self.pieces)
        if self.pad and larger:
            size, larger = size + 1, 0
        return [
            (piece * size + min(piece, larger), (piece + 1) * size + min(piece + 1, larger))
            for piece in range(self.first_piece, (self.rank + 1) * self.pieces // self.world_size)
            if size or piece < larger
        ]
