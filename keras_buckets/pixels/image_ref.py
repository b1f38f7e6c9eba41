"""What a worker is told about one row."""

from typing import NamedTuple

# A row's pixels come from its file, from its file with a copy for the cache, or from a cache or pack.
FILE, WANTED, RAW, LZ4 = 0, -1, 1, 2


class ImageRef(NamedTuple):
    """All that is needed to load one row, so that no worker holds the table.

    `height` and `width` are as displayed, and `out_height` and `out_width` as stored; both are before `turn`.
    A `file_size` of -1 is unknown, and an `orientation` of 0 is the file's own.
    """

    row: int
    name: str
    height: int
    width: int
    out_height: int
    out_width: int
    file_size: int
    orientation: int
    page: int
    turn: int
    codec: int = FILE
    offset: int = 0
    length: int = 0
    checksum: int = 0

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def stored_size(self) -> tuple[int, int]:
        return self.out_height, self.out_width

    @property
    def is_read_whole(self) -> bool:
        return not self.page and self.file_size < 16 * 2**20

    def __str__(self) -> str:
        return f"row {self.row}, {self.name}" + (f", page {self.page}" if self.page else "")


class RefBlock(NamedTuple):
    """Some `ImageRef`s as plain lists, which are quick to pickle. `stored` are their places in a cache or pack."""

    rows: list[int]
    names: list[str]
    numbers: list[list[int]]
    stored: list[list[int]] | None

    def refs(self) -> list[ImageRef]:
        columns = zip(self.rows, self.names, self.numbers, self.stored or [[]] * len(self.rows), strict=True)
        return [ImageRef(row, name, *numbers, *stored) for row, name, numbers, stored in columns]
