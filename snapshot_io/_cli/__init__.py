"""The snapshot-io command."""
