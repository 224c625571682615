"""This machine: our folders, the programs that we install, and Linux namespaces."""
