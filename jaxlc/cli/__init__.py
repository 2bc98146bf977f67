"""The `jaxlc` command, its study files and the bundled examples."""
