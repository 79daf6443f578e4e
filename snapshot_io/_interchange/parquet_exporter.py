"""The exporter to one Parquet file, which any reader takes and from which an import gives back equal elements."""

import json
from collections.abc import Iterator
from contextlib import closing
from typing import BinaryIO

import pyarrow.parquet as pq

from snapshot_io._arrow import annotations
from snapshot_io._arrow.decoding import in_pieces
from snapshot_io._base.limits import MIB
from snapshot_io._interchange.exporting import Exporter
from snapshot_io._views.arrow import ArrowConverter
from snapshot_io._views.snapshot import Snapshot, view_of

_ROW_GROUP_BYTES = 8 * MIB


class ParquetExporter(Exporter):
    """The exporter that writes row groups of a few MiB, compressed with zstd."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot)
        self._converter = ArrowConverter(view_of(snapshot), for_parquet=True)

    def write(self, stream: BinaryIO) -> Iterator[int]:
        schema = self._converter.schema
        if metadata := view_of(self.snapshot).metadata():
            schema = annotations.with_marks(schema, {annotations.METADATA: json.dumps(metadata)})
        with (
            pq.ParquetWriter(stream, schema, compression="zstd", write_page_checksum=True) as writer,
            closing(self._converter.record_batches(view_of(self.snapshot))) as batches,
        ):
            for table in in_pieces(batches, _ROW_GROUP_BYTES, _ROW_GROUP_BYTES):
                writer.write_table(table, row_group_size=len(table))
                yield len(table)
