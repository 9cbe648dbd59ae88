#!/bin/sh
# usage: lock-hash.sh FOLDER
# The SHA-256 that labels an image: that of the lock's files, one after the other.
set -eu
cd "$1"
for file in conda-lock.yml requirements.txt requirements-source.txt; do
    [ ! -f "$file" ] || cat "$file"
done | sha256sum | cut -d ' ' -f 1
