"""Each target puts an input into one place of a sound snapshot, and then reads the snapshot in every way."""

import contextlib
import shutil
import tarfile
from functools import partial

from crc32c import crc32c
from google.protobuf.message import DecodeError

import snapshot_io as sio
import snapshot_io._formats.tensorflow.indexed_table
import snapshot_io._ops.verify
from snapshot_io._catalog.metadata import NewerFormatError
from snapshot_io._formats.tensorflow.records import mask, record_header
from snapshot_io._proto.snapshot_pb2 import SnapshotMetadataRecord
from tests.support.corpus import CORPUS
from tests.support.elements import contents, shard_files
from tests.support.forging import forge_block, forge_index, frames_in, write_record
from tests.support.untidy import HINTS, untidy
from tests.support.version_1001 import put_1001

FROM_TENSORFLOW = [
    *(f"tf2.21.0-save-{name}" for name in ("ragged-batch", "ragged", "sparse", "strings", "nested", "snappy", "gzip")),
    "tf2.21.0-snapshot-default",
    "tf2.21.0-distributed-none",
    "tf2.1.4-legacy-none-shards",
    "tf2.2.3-legacy-snappy-nonempty",
]
# A few in each snapshot, so that its header stays within the size of an input.
UNTIDY_FIELDS = [("messages",), ("graphs",), ("tiles", "rows", "boxes"), ("source", "score", "amount", "key", "args")]


def with_record_checksums(data):
    repaired = b""
    while len(data) >= 16 and (end := 12 + int.from_bytes(data[:8], "little")) + 4 <= len(data):
        repaired += record_header(end - 12) + data[12:end] + mask(crc32c(data[12:end])).to_bytes(4, "little")
        data = data[end + 4 :]
    return repaired + data


def put_file(file, repair, path, data):
    file.write_bytes(with_record_checksums(data) if repair else data)


def put_manifest(path, data):
    write_record(path, SnapshotMetadataRecord.FromString(data))


def put_header(path, data):
    def change(header, body):
        header.ParseFromString(data)
        return body

    forge_block(path, change)


def put_body(path, data):
    forge_block(path, lambda header, body: data)


def put_index(path, data):
    forge_index(path, lambda summary: summary.ParseFromString(data))


def put_index_of_a_run(path, data):
    put_index(path, data)
    (path / "snapshot.metadata").unlink()


class Targets:
    def __init__(self, folder):
        shutil.rmtree(folder, ignore_errors=True)
        self._targets = []
        for compression in ("zstd", "none"):
            old = put_1001(folder / f"{compression} 1001", f"every-kind-{compression}")
            sio.convert(old, folder / compression, compression=compression)
            self._add_columnar(old)
            self._add_columnar(folder / compression)
        for keys in UNTIDY_FIELDS:
            path = folder / keys[0]
            elements = [{key: element[key] for key in keys if key in element} for element in untidy()[24:29]]
            sio.write(path, elements, compression="none", hints=HINTS if "args" in keys else None)
            self._add_columnar(path)
            self._add(path, put_manifest, (path / "snapshot.metadata").read_bytes())
        sio.merge([folder / "zstd 1001"], folder / "1001 in 1002")
        self._add_columnar(folder / "1001 in 1002")
        sio.convert(folder / "zstd", folder / "ours", format="tensorflow", compression="snappy")
        for path in (folder / "zstd", folder / "zstd 1001", folder / "ours"):
            self._add(path, put_manifest, (path / "snapshot.metadata").read_bytes())
        with tarfile.open(CORPUS) as archive:
            archive.extractall(
                folder,
                [
                    m
                    for m in archive
                    if m.name.removeprefix("./").split("/")[0] in FROM_TENSORFLOW and "/streams" not in m.name
                ],
                filter="data",
            )
        for case in FROM_TENSORFLOW:
            path = folder / case / "snapshot"
            for file in [*shard_files(path)[:1], *sorted(path.glob("chunks/*"))[:1]]:
                self._add_file(path, file, repair=True)
            for file in [*path.rglob("snapshot.metadata"), *path.glob("*.pb")]:
                self._add_file(path, file)
        shutil.copytree(
            folder / FROM_TENSORFLOW[0] / "snapshot", folder / "no spec", ignore=shutil.ignore_patterns("*.pb")
        )
        self._add_file(folder / "no spec", shard_files(folder / "no spec")[0], repair=True)

    def _add(self, path, put, seed):
        self._targets.append((path, contents(path), put, seed))

    def _add_columnar(self, path):
        (file,) = shard_files(path)
        _, (_, header, body), (_, summary, _) = frames_in(file)
        self._add(path, put_header, header)
        self._add(path, put_body, body)
        self._add(path, put_index, summary)
        self._add(path, put_index_of_a_run, summary)
        self._add_file(path, file)

    def _add_file(self, path, file, repair=False):
        self._add(path, partial(put_file, file, repair), file.read_bytes())

    def seeds(self):
        return [bytes([number]) + seed for number, (*_, seed) in enumerate(self._targets)]

    def run(self, data):
        """Whether the snapshot still verifies."""
        if not data or data[0] >= len(self._targets):
            return False
        path, files, put, _ = self._targets[data[0]]
        try:
            with contextlib.suppress(DecodeError):
                put(path, data[1:])
                return self._read(path)
            return False
        finally:
            for name, whole in files.items():
                (path / name).write_bytes(whole)

    @staticmethod
    def _read(path):
        for read in (
            list,
            repr,
            lambda snap: snap.to_numpy(),
            lambda snap: [snap[-1] for _ in snap.shuffle(0)[:1]],
        ):
            try:
                read(sio.open(path, threads=1))
            except sio.SnapshotError:
                continue
            except DecodeError as error:
                raise AssertionError("a raw protobuf error") from error
        try:
            return sio.verify(path, threads=1).ok
        except sio.SnapshotNotFoundError:
            # Metadata with no graph hash is no longer a pipeline's, and has to be opened by its own folder.
            if (path / "snapshot.metadata").exists():
                raise
            return False
        except NewerFormatError:
            return False
        except DecodeError as error:
            raise AssertionError("a raw protobuf error") from error
