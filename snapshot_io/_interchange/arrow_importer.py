"""Arrow's IPC files and streams, which is also what Feather files and saved Hugging Face datasets are."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from snapshot_io._ingest.hugging_face import label_names
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._interchange.table_importer import OpenedFile, TableImporter

_FILE_MAGIC = b"ARROW1"
_OLD_FEATHER_MAGIC = b"FEA1"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class ArrowImporter(TableImporter):
    """The importer of Arrow's IPC files and streams."""

    title = "Arrow"

    def metadata_of(self, file: SourceFile, schema: pa.Schema) -> dict[str, Any]:
        metadata = super().metadata_of(file, schema)
        if file is self.files[0] and file.beside("state.json") and (info := file.beside("dataset_info.json")):
            described = info.json()
            metadata |= label_names(described.get("features") if isinstance(described, dict) else None)
        return metadata

    def outline(self, opened: OpenedFile) -> tuple[pa.Schema, None]:
        opened.place = "the schema"
        reader = self._reader(opened)
        return reader.schema, None

    def _reader(self, opened: OpenedFile) -> Any:
        start, options = opened.file.read(0, 8), pa.ipc.IpcReadOptions(use_threads=self.request.threads > 2)
        opened.stream.seek(0)
        if start.startswith(_FILE_MAGIC):
            return pa.ipc.open_file(opened.stream, options=options)
        if start.startswith(_OLD_FEATHER_MAGIC):
            from pyarrow import feather

            return feather.read_table(opened.stream, memory_map=False).to_reader()
        return pa.ipc.open_stream(opened.stream, options=options)

    def batches(self, opened: OpenedFile, skip: int, stop: int) -> Iterator[tuple[int, pa.RecordBatch]]:
        row = 0
        opened.place = "record batch 0, from row 0 on"
        for number, batch in enumerate(self._unchecked_batches(opened), 1):
            # The format has no checksums, and pyarrow trusts every offset unless it is asked.
            batch.validate(full=True)
            yield row, batch
            row += len(batch)
            opened.place = f"record batch {number}, from row {row} on"

    def _unchecked_batches(self, opened: OpenedFile) -> Iterator[pa.RecordBatch]:
        file, reader = opened.file, self._reader(opened)
        if isinstance(reader, pa.ipc.RecordBatchFileReader):
            yield from map(reader.get_batch, range(reader.num_record_batches))
            return
        yield from reader
        if file.read(0, 4) != _END_OF_STREAM[:4]:
            return  # Old Feather, or a stream from before Arrow 0.15.
        end = opened.stream.tell()
        if file.read(end - len(_END_OF_STREAM), len(_END_OF_STREAM)) != _END_OF_STREAM:
            raise file.damaged(f"offset {end}", "the stream has no end mark, so it was cut or its writer never closed")
        if end < file.size:
            raise file.damaged(f"offset {end}", "the stream ends there, but the file goes on", "Keep one to a file.")
