"""The `jaxdist` command: each module parses flags, calls the library and prints."""
