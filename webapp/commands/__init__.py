"""The subcommands of `turnlens`."""
