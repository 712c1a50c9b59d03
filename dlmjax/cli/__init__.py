"""The `dlmjax` command: one thin file for each subcommand. Each imports JAX only once it runs."""
