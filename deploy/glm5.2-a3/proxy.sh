#!/usr/bin/env bash
# Written by `ascend-kv deploy`. Change the topology file, not this one.
# The proxy of glm5. Run it on 192.0.2.1.
set -euo pipefail

if [[ -z ${ASCEND_KV_SECRET:-} ]]; then
  export ASCEND_KV_SECRET_FILE=${ASCEND_KV_SECRET_FILE:-$(dirname "$(realpath "$0")")/secret}
  if [[ ! -r $ASCEND_KV_SECRET_FILE ]]; then
    echo "cannot read $ASCEND_KV_SECRET_FILE: ascend-kv deploy makes it, and every host needs a copy" >&2
    exit 2
  fi
fi

exec ascend-kv proxy --host 192.0.2.1 --port 8000 --register-port 8001 "$@"
