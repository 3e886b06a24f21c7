#!/bin/sh
# Cargo's runner for test binaries. Only the end-to-end tests load kernel programs, so only they get root.
set -eu

if [ "${CARGO_PKG_NAME:-}" != kernspan-tests ] || [ "$(id -u)" = 0 ]; then
    exec "$@"
fi

echo "xtask: using sudo to run the end-to-end tests" >&2
# Python must leave no files of root's in the user's checkout or cache.
exec sudo env PYTHONDONTWRITEBYTECODE=1 \
    KERNSPAN_BIN="$KERNSPAN_BIN" KERNSPAN_CACHE="$KERNSPAN_CACHE" "$@"
