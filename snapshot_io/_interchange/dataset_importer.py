"""The importer of a Hugging Face Dataset or DatasetDict that is in memory, as if it had been saved first."""

from functools import partial
from typing import Any

from snapshot_io._base.errors import Problem, SpecError
from snapshot_io._catalog.labels import joined_metadata
from snapshot_io._ingest.hugging_face import classes_of_dataset, json_columns, shown_features, tables_of
from snapshot_io._interchange.importer import Importer, ImportRequest, Pieces, SourceBatch
from snapshot_io._interchange.splits import ALL, chosen_among
from snapshot_io._schema.kinds.json import JsonSpec
from snapshot_io._write.tables import PIECE_BYTES


class DatasetImporter(Importer):
    """The importer of a dataset's rows. It has no files, so a resume compares the rows that are stored."""

    def __init__(self, source: Any, request: ImportRequest) -> None:
        super().__init__([], request)
        if isinstance(source, dict):
            splits = {str(name): dataset for name, dataset in source.items()}
            self._splits = {name: splits[name] for name in chosen_among("The DatasetDict", splits, request.split)}
        elif request.split is None:
            self._splits = {"": source}
        else:
            raise ValueError(Problem("The source is a single Dataset, with no splits.", "Leave the split out."))
        for name, dataset in self._splits.items():
            if dataset.format["type"] == "custom":
                advice = "Pass it to `write` for the transformed rows, or pass dataset.with_format(None)."
                raise ValueError(Problem("The Dataset has a transform, which its stored rows lack.", advice))
            if request.split == ALL and "split" in dataset.column_names:
                raise SpecError(Problem(f"The split {name!r} has a field 'split'.", "Convert each split on its own."))
        self.metadata = joined_metadata({f"the split {n!r}": classes_of_dataset(d) for n, d in self._splits.items()})
        self.hints = {n: JsonSpec() for d in self._splits.values() for n in json_columns(shown_features(d))}
        self.count = sum(map(len, self._splits.values()))

    def pieces(self, skip: int) -> Pieces:
        import pyarrow as pa

        nowhere: Any = None
        for name, dataset in self._splits.items():
            row = skip
            for table in tables_of(dataset, PIECE_BYTES, skip) if not skip or skip < len(dataset) else ():
                if self.request.split == ALL:
                    table = table.append_column("split", pa.repeat(name, len(table)))
                yield SourceBatch(table, nowhere, partial(_place, name, row))
                row += len(table)
            skip = max(0, skip - len(dataset))


def _place(split: str, first: int, row: int) -> str:
    return f"row {first + row} of the " + (f"split {split!r}" if split else "Dataset")
