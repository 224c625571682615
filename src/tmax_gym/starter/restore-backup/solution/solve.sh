#!/bin/bash
# With --incremental, tar also removes what each archive records as gone.
mkdir -p restore
for archive in full-2024-06-10 incr-2024-06-11 incr-2024-06-12; do
    tar --incremental -xzpf "backups/wiki-$archive.tar.gz" -C restore
done
