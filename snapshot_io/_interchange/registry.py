"""The formats that can be imported and exported. Each one's code is loaded when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from snapshot_io._interchange.exporting import Exporter
    from snapshot_io._interchange.importer import Importer


class FileFormat(NamedTuple):
    """A format of other programs' files, and where its importer and its exporter are."""

    name: str
    title: str
    importer_at: str  # "module:class", in this package.
    exporter_at: str = ""
    compressions: tuple[str, ...] = ()  # That a whole exported file may have.

    def importer(self) -> "type[Importer]":
        importer: type[Importer] = self._load(self.importer_at)
        return importer

    def exporter(self) -> "type[Exporter]":
        exporter: type[Exporter] = self._load(self.exporter_at)
        return exporter

    def _load(self, place: str) -> Any:
        module, _, name = place.partition(":")
        try:
            return getattr(importlib.import_module(f"{__package__}.{module}"), name)
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] != "pyarrow":
                raise
            raise ImportError(
                f"{self.title} files need pyarrow. Install snapshot_io with its `arrow` extra."
            ) from error


FILE_FORMATS = {
    format.name: format
    for format in (
        FileFormat(
            "tfrecord",
            "TFRecord",
            "tfrecord_importer:TFRecordImporter",
            "tfrecord_exporter:TFRecordExporter",
            compressions=("gzip", "zlib"),
        ),
        FileFormat("tfds", "TFDS", "tfds_importer:TfdsImporter"),
        FileFormat(
            "parquet",
            "Parquet",
            "parquet_importer:ParquetImporter",
            "parquet_exporter:ParquetExporter",
        ),
        FileFormat("arrow", "Arrow", "arrow_importer:ArrowImporter"),
        FileFormat(
            "jsonl",
            "JSON Lines",
            "jsonl_importer:JsonLinesImporter",
            "jsonl_exporter:JsonLinesExporter",
            compressions=("gzip", "zstd"),
        ),
        FileFormat("csv", "CSV", "csv_importer:CsvImporter"),
        FileFormat("text", "text", "text_importer:TextImporter"),
        FileFormat("numpy", "numpy", "array_importer:NumpyImporter"),
        FileFormat("safetensors", "safetensors", "array_importer:SafetensorsImporter"),
        FileFormat("webdataset", "tar", "webdataset_importer:WebDatasetImporter"),
        FileFormat("files", "plain", "files_importer:FilesImporter"),
    )
}
EXPORTED = [name for name, format in FILE_FORMATS.items() if format.exporter_at]
