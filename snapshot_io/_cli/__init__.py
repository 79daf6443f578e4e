"""The snapshot-io command.

`commands` and `showing` hold the subcommands, `arguments` the options that they share, and `display` the printing.
"""
