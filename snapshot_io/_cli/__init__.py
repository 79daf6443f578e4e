"""The snapshot-io command. `commands` has the subcommands and their options, and `output` what they print."""
