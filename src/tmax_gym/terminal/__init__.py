"""One persistent bash, driven over a single terminal stream."""
