"""The splits of a dataset, with their shards one after another."""

import hashlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing

from snapshot_io._errors import IncompleteSnapshotError, Problem, refuse_lfs_pointer
from snapshot_io._interchange.importer import Batch, Elements, Importer, Pieces, Request
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._interchange.tfds.decoding import Decoder, Mismatch
from snapshot_io._interchange.tfds.features import AS_TFRECORDS, Node, features_in, hints_of, spec_of, tensors_in
from snapshot_io._interchange.tfds.splits import shards_of
from snapshot_io._interchange.tfrecord.examples import NoExample, parse_examples
from snapshot_io._interchange.tfrecord.records import Records, records_in
from snapshot_io._limits import MAX_METADATA_BYTES, MIB

_INFLATED_BYTES = 8 * MIB


class TfdsImporter(Importer):
    def __init__(self, files: Sequence[SourceFile], request: Request) -> None:
        (self._info_file,) = files
        self._shards = shards_of(self._info_file, request.split)
        super().__init__(self._shards.files, request)

    def prepare(self) -> None:
        features_file = self._info_file.beside("features.json")
        if features_file is None:
            raise IncompleteSnapshotError(
                Problem(f"{self._info_file.name} has no features.json beside it.", AS_TFRECORDS)
            )
        self._root = features_in(features_file)
        self.form = hashlib.sha256(ascii(self._root).encode()).hexdigest()
        self._inflates = any(tensor.encoding == "zlib" for _, tensor, _ in tensors_in(self._root))
        self.count = None if None in self._shards.lengths else sum(filter(None, self._shards.lengths))
        if isinstance(self._root, dict) and self.files and self.count != 0:
            self.hints = hints_of(self._root)
        else:
            self.spec = spec_of(self._root)
        self.metadata = {"tfds": self._shards.about}
        if label_names := _label_names(self._root, features_file):
            self.metadata["label_names"] = label_names

    def pieces(self, skip: int) -> Pieces:
        with closing(self._records(skip)) as pieces:
            for records in pieces:
                yield from self._decoded(records)

    def _records(self, skip: int) -> Generator[Records, None, None]:
        for file, listed in zip(self.files, self._shards.lengths, strict=True):
            # The file that a resume stopped at the end of is read again, since its length may not have been checked.
            if listed is not None and skip > listed:
                skip -= listed
                continue
            count = yield from records_in(file, skip)
            if listed is not None and count != listed:
                reason = f"it ends after {count:,} records, but dataset_info.json lists {listed:,}"
                raise file.damaged(f"offset {file.size}", reason)
            skip = max(skip - count, 0)

    def _decoded(self, records: Records) -> Iterator[Batch | Elements]:
        """Tensors can inflate a thousandfold, so the records before tell how many to decode at once."""
        start, step = 0, 1 if self._inflates else records.size
        while start < records.size:
            some = records.cut(start, start + step)
            try:
                decoder = Decoder(parse_examples(some).context, some.size)
                batch = decoder.batch(self._root)
            except NoExample as error:
                raise some.file.damaged(some.place(error.row), "the record is not an Example", AS_TFRECORDS) from None
            except Mismatch as error:
                raise some.file.damaged(some.place(error.row), error, AS_TFRECORDS) from None
            yield some.as_piece(batch)
            start += step
            step = max(1, min(4 * step, step * _INFLATED_BYTES // (decoder.inflated_bytes + 1)))


def _label_names(root: Node, features_file: SourceFile) -> dict[str, list[str]]:
    found = {}
    for keys, tensor, _ in tensors_in(root):
        stem = "-".join(key.replace("/", ".") for key in keys)
        if tensor.has_labels and (file := features_file.beside(f"{stem}.labels.txt")) is not None:
            data = file.read(0, min(file.size, MAX_METADATA_BYTES))
            refuse_lfs_pointer(file.name, data)
            lines = data.decode("utf-8", "surrogateescape").split("\n")
            found["/".join(keys)] = [line.strip() for line in lines if line.strip()]
    return found
