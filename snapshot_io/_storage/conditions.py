"""How each object store puts a file only if it is still the version that was seen. Each call is one attempt."""

import functools
from typing import Any
from urllib.parse import quote

from snapshot_io._storage.failures import causes, http_status


class Conditions:
    """What any file system offers: it can refuse to replace a file, but can't compare versions."""

    compares_versions = False

    def version(self, filesystem: Any, path: str) -> str:
        """The tag that changes whenever the file does."""
        return ""

    def put_if(self, filesystem: Any, path: str, data: bytes, version: str | None) -> None:
        """Put the file if it has this version, or with None if there is none."""
        filesystem.pipe_file(path, data, mode="create" if version is None else "overwrite")

    def put(self, filesystem: Any, path: str, data: bytes) -> None:
        filesystem.pipe_file(path, data)

    def are_unknown_to_the_server(self, error: OSError) -> bool:
        return http_status(error) == 501 or any("NotImplemented" in str(cause) for cause in causes(error))


@functools.cache
def _trying_once(s3_class: type) -> type:
    # A class of its own has its own cached instances, so the user's keep their retries.
    return type(s3_class.__name__, (s3_class,), {"retries": 1})


class _S3(Conditions):
    compares_versions = True

    def version(self, filesystem: Any, path: str) -> str:
        bucket, key, _ = filesystem.split_path(path)
        return str(filesystem.call_s3("head_object", Bucket=bucket, Key=key).get("ETag", ""))

    def put_if(self, filesystem: Any, path: str, data: bytes, version: str | None) -> None:
        self.put(filesystem, path, data, **({"IfNoneMatch": "*"} if version is None else {"IfMatch": version}))

    def put(self, filesystem: Any, path: str, data: bytes, **condition: str) -> None:
        # s3fs and botocore would each send it again by themselves, perhaps over a later writer's commit.
        options = dict(filesystem.storage_options)
        options["config_kwargs"] = (options.get("config_kwargs") or {}) | {"retries": {"total_max_attempts": 1}}
        s3_class: Any = type(filesystem)
        once = _trying_once(s3_class)(*filesystem.storage_args, **options)
        bucket, key, _ = once.split_path(path)
        once.call_s3("put_object", Bucket=bucket, Key=key, Body=data, **condition)


class _Azure(Conditions):
    compares_versions = True

    def version(self, filesystem: Any, path: str) -> str:
        return str(filesystem.info(path, refresh=True).get("etag") or "")

    def put_if(self, filesystem: Any, path: str, data: bytes, version: str | None) -> None:
        from azure.core import MatchConditions

        if version is None:
            filesystem.pipe_file(path, data, overwrite=False, retry_total=0)
        else:
            filesystem.pipe_file(path, data, etag=version, match_condition=MatchConditions.IfNotModified, retry_total=0)

    def put(self, filesystem: Any, path: str, data: bytes) -> None:
        filesystem.pipe_file(path, data, retry_total=0)


class _GoogleCloud(Conditions):
    compares_versions = True

    def version(self, filesystem: Any, path: str) -> str:
        filesystem.invalidate_cache()
        return str(filesystem.info(path).get("generation") or "")

    def put_if(self, filesystem: Any, path: str, data: bytes, version: str | None) -> None:
        # gcsfs's own uploads take no generation. It repeats this one after a failure, which the condition makes safe.
        bucket, key, _ = filesystem.split_path(path)
        url = f"{filesystem.base.removesuffix('storage/v1/')}upload/storage/v1/b/{quote(bucket, safe='')}/o"
        filesystem.call("POST", url, uploadType="media", name=key, ifGenerationMatch=version or "0", data=data)

    def are_unknown_to_the_server(self, error: OSError) -> bool:
        # A bucket that takes no such upload calls it a bad request, which gcsfs may raise with no status.
        return http_status(error) in (400, 501) or "Bad Request" in str(error)


_BY_LIBRARY = {"s3fs": _S3(), "adlfs": _Azure(), "gcsfs": _GoogleCloud()}


def conditions_of(filesystem: Any) -> Conditions:
    libraries = [kind.__module__.partition(".")[0] for kind in type(filesystem).__mro__]
    return next((_BY_LIBRARY[name] for name in libraries if name in _BY_LIBRARY), Conditions())
