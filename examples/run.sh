#!/bin/sh
# Starts the echo server on an ephemeral port, loads it with echo_client, and stops it.
#
#   examples/run.sh DIRECTORY [CLIENT_OPTION...]     DIRECTORY contains the built examples
set -eu

example_directory=$1
shift

temp_directory=$(mktemp -d)
server=
trap 'rm -rf "$temp_directory"; [ -z "$server" ] || kill "$server"' EXIT
trap 'exit 1' INT TERM

mkfifo "$temp_directory/output"
${EMULATOR:-} "$example_directory/echo" 127.0.0.1:0 >"$temp_directory/output" &
server=$!
read -r listen_line <"$temp_directory/output"
echo "$listen_line"

${EMULATOR:-} "$example_directory/echo_client" "$@" "${listen_line#listening on }"

while read -r field kibibytes _; do
    [ "$field" != VmHWM: ] || echo "server memory:       $kibibytes KiB peak RSS"
done <"/proc/$server/status"

kill "$server"
stopped_pid=$server server=
wait "$stopped_pid"
