"""Reads the rows of Parquet files, and of Arrow IPC files and streams."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from longship_prepare.formats import ARROW_FILE_MAGIC
from longship_prepare.records import select_columns
from longship_prepare.streams import InputStream, open_blocks

BATCH_ROWS = 64  # converted to Python objects at a time

LocatedRecords = Iterator[tuple[str, dict[str, Any]]]


@contextmanager
def _open_seekable(stream: InputStream) -> Iterator[IO[bytes]]:
    """The index is at the end, so a pipe or a compressed file is copied to a temporary file."""
    if stream.file.seekable() and not stream.is_compressed:
        yield stream.file
        return
    with tempfile.TemporaryFile() as file:
        file.writelines(stream.blocks)
        yield file


def _convert_batches(stream: InputStream, batches: Iterable[Any]) -> LocatedRecords:
    row_number = 0
    for batch in batches:
        for first_row in range(0, batch.num_rows, BATCH_ROWS):
            for record in batch.slice(first_row, BATCH_ROWS).to_pylist():
                row_number += 1
                yield f"{stream.path}: row {row_number}", record


def _track_position(stream: InputStream, batches: Iterable[Any], batch_count: int) -> Iterator[Any]:
    byte_count = os.fstat(stream.file.fileno()).st_size
    for batch_number, batch in enumerate(batches, 1):
        stream.position = byte_count * batch_number // max(batch_count, batch_number)
        yield batch


def read_parquet_records(stream: InputStream, text_field: str | None) -> LocatedRecords:
    with _open_seekable(stream) as source:
        # Without buffer_size, a column of a row group is read whole, however large.
        file = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
        columns = select_columns(file.schema_arrow.names, text_field, str(stream.path))
        batches = file.iter_batches(BATCH_ROWS, columns=columns, use_threads=False)
        batch_count = file.metadata.num_rows // BATCH_ROWS
        yield from _convert_batches(stream, _track_position(stream, batches, batch_count))


def _read_ipc_records(
    stream: InputStream, schema: Any, batches: Iterable[Any], text_field: str | None
) -> LocatedRecords:
    columns = select_columns(schema.names, text_field, str(stream.path))

    def select_valid_columns(batch: Any) -> Any:
        batch = batch.select(columns)
        batch.validate(full=True)  # the IPC reader does not check offsets against their buffers
        return batch

    return _convert_batches(stream, map(select_valid_columns, batches))


def read_arrow_records(stream: InputStream, text_field: str | None) -> LocatedRecords:
    if not stream.head.startswith(ARROW_FILE_MAGIC):
        source = open_blocks(stream.blocks)
        try:
            while source.peek(1):  # concatenated streams
                reader = pyarrow.ipc.open_stream(source)
                yield from _read_ipc_records(stream, reader.schema, reader, text_field)
        except MemoryError:  # from a corrupt length
            raise pyarrow.ArrowInvalid("a record batch is larger than memory") from None
        return
    with _open_seekable(stream) as seekable_source:
        file = pyarrow.ipc.open_file(seekable_source)
        batch_count = file.num_record_batches
        batches = _track_position(stream, map(file.get_batch, range(batch_count)), batch_count)
        yield from _read_ipc_records(stream, file.schema, batches, text_field)
