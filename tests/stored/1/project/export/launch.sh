#!/bin/bash
# The servers of an rrlab rule table. They start one at a time, since each measures the free memory.
# When one of them or this script ends, they all do.
set -eu
trap 'kill $(jobs -p) 2>/dev/null' EXIT
ready() { until curl -sf --noproxy '*' -o /dev/null "http://127.0.0.1:$1/health"; do kill -0 $!; sleep 1; done; }
cd /srv/project

# short: 7,360 MB, 46% of 16,000 MB, with room for 5,976,064 tokens
vllm serve m --enable-prompt-tokens-details --no-enable-prefix-caching --gpu-memory-utilization 0.46 --host 127.0.0.1 --port 8001 &
ready 8001

# base: 7,360 MB, 46% of 16,000 MB, with room for 5,976,064 tokens
vllm serve m --enable-prompt-tokens-details --no-enable-prefix-caching --gpu-memory-utilization 0.46 --host 127.0.0.1 --port 8002 &
ready 8002

wait -n
