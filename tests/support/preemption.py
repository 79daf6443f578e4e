"""Cutting a conversion off at a known point."""


class Preempted(Exception):
    pass


def stop_after(count):
    """A progress function."""

    def report(done):
        if done >= count:
            raise Preempted

    return report
