#!/bin/sh
# Usage: request.sh IMAGE.jpg [http://localhost:8501]
set -eu
{ printf '{"instances": [{"b64": "'; base64 < "$1" | tr -d '\n'; printf '"}]}'; } |
  curl --silent --show-error --fail-with-body --data-binary @- \
    "${2:-http://localhost:8501}/v1/models/tfedge:predict"
