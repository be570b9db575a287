#!/bin/bash
# Installs $MODEL under the real launchd, kills the daemon, and expects it to serve again.
set -euo pipefail

scope=("$@")
service() {
  if ((${#scope[@]})); then
    sudo "$(command -v treadle)" service "$@" "${scope[@]}"
  else
    treadle service "$@"
  fi
}
complete_a_prompt() {
  curl --fail --silent --show-error --retry 30 --retry-all-errors --retry-delay 2 \
    http://127.0.0.1:8440/v1/completions --data '{"prompt": "A treadle is", "max_tokens": 8}'
}

trap 'service uninstall' EXIT
service install --print "$MODEL" | plutil -lint -
service install "$MODEL"
service install "$MODEL"
complete_a_prompt
treadle status --json | jq --exit-status '.models[0].operations == "fused"'
kill -KILL "$(treadle status --json | jq .pid)"
complete_a_prompt
service restart
complete_a_prompt
