"""The Sandbox protocol, its backends and their conformance suite."""
