#!/bin/sh
# usage: select-lock.sh STACK DESTINATION      (from the build context)
# DESTINATION/lock gets the lock without the user's own code, so that the stack's layer outlives
# a change to that code. DESTINATION/project gets the whole lock, and that code.
set -eu
stack=${1:-cuda12} destination=$2
case $stack in
    cuda12) folder=. ;;
    cuda13 | cpu) folder=stacks/$stack ;;
    *) folder=$stack ;;
esac
if [ ! -f "$folder/conda-lock.yml" ] && [ ! -f "$folder/environment.yml" ]; then
    echo "STACK=$stack is not cuda12, cuda13, cpu, or a folder with a lock inside the build context" >&2
    exit 2
fi

mkdir -p "$destination/lock" "$destination/project"
for file in conda-lock.yml environment.yml requirements.txt requirements-source.txt; do
    [ -f "$folder/$file" ] || continue
    cp "$folder/$file" "$destination/project/"
    sed -E '/^(-e +"?)?\./d' "$folder/$file" >"$destination/lock/$file"
done
if grep -qsE '^(-e +"?)?\.' "$folder/requirements-source.txt"; then
    tar -C "$folder" -c --exclude=.git --exclude=.venv --exclude=.stacks --exclude='*.sif' . |
        tar -C "$destination/project" -x --no-same-owner
fi
chmod -R a+rX "$destination"
