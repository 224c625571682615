"""The `tmax-gym` command."""
