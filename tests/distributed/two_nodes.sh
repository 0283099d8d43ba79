#!/usr/bin/env bash
# Runs a command beside a two-node Ray cluster at 10.9.0.1:6379. Call it only through tests/isolation.py:
# this namespace is the head's, a second one is the other node's, and a veth pair is their only link.
set -euo pipefail
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1

unshare --net sleep infinity &
other=$!
until [ "$(readlink /proc/$other/ns/net)" != "$(readlink /proc/self/ns/net)" ]; do sleep 0.1; done
ip link add head type veth peer name node netns $other
ip address add 10.9.0.1/24 dev head
ip link set head up
nsenter --net --target $other sh -c 'ip link set lo up; ip address add 10.9.0.2/24 dev node; ip link set node up'

ray get-auth-token --generate > /dev/null
small=(--num-cpus=1 --object-store-memory=100000000)
ray start --head --node-ip-address=10.9.0.1 --port=6379 --include-dashboard=false "${small[@]}"
nsenter --net --target $other ray start --address=10.9.0.1:6379 --node-ip-address=10.9.0.2 "${small[@]}"
"$@"
