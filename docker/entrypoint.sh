#!/bin/bash
# The image's variables already activate the stack. This adds the packages' own activation scripts.
# shellcheck source=/dev/null
[ ! -f /opt/envkit/stack/bin/activate.sh ] || source /opt/envkit/stack/bin/activate.sh
exec "$@"
