"""What the exceptions of the client libraries mean."""

from collections.abc import Iterator


def causes(error: BaseException) -> Iterator[BaseException]:
    """An exception, and then each that it was raised from or during."""
    seen = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__ or link.__context__


def _own_status(error: BaseException) -> object:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    # Azure; requests and httpx; aiohttp; gcsfs.
    for holder, name in ((error, "status_code"), (response, "status_code"), (error, "status"), (error, "code")):
        if isinstance(status := getattr(holder, name, None), int):
            return status
    return None


def http_status(error: BaseException) -> int | None:
    """The status of the reply that led to an exception, however it has been wrapped since. None if there was none."""
    for link in causes(error):
        if isinstance(status := _own_status(link), int) and 100 <= status < 600:
            return status
    return None
