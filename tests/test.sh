# The harness for suites in shell. A suite sources this file, defines functions named test_NAME,
# and ends with `run_suite "$@"`. A test starts at the root of the source tree. $BUILD is the build
# directory, and $temp_dir is a temporary directory that is removed when the test ends.
set -eu

BUILD=${BUILD:-build}

fail() {
    echo "$*" >&2
    exit 1
}

skip() {
    echo "$*" >&2
    exit 77
}

# require_program PROGRAM PACKAGE: skips the test unless PROGRAM is on PATH.
require_program() {
    command -v "$1" >/dev/null || skip "needs $2"
}

# expect_line PATTERN FILE: fails unless a line of FILE matches the extended regular expression PATTERN.
expect_line() {
    grep -Eq -- "$1" "$2" || fail "no line matches '$1' in: $(cat "$2")"
}

# wait_until COMMAND...: retries COMMAND until it succeeds, with a timeout of 20 seconds.
wait_until() {
    remaining_attempts=400
    until "$@"; do
        remaining_attempts=$((remaining_attempts - 1))
        [ "$remaining_attempts" -gt 0 ] || fail "timed out waiting for: $*"
        sleep 0.05
    done
}

# start_background COMMAND...: sets $pid. The process is killed when the test ends.
start_background() {
    "$@" &
    pid=$!
    started="$started $pid"
}

# start_server LOG COMMAND...: starts a server example, and sets $pid, $address and $port.
start_server() {
    log=$1
    shift
    start_background "$@" >"$log" 2>&1
    wait_until grep -q '^listening on ' "$log"
    address=$(sed -n 's/^listening on //p' "$log" | head -n 1)
    port=${address##*:}
}

clean_up() {
    for pid in $started; do
        kill -KILL "$pid" 2>/dev/null || true
    done
    rm -rf "$temp_dir"
}

run_suite() {
    if [ "${1:---list}" = --list ]; then
        sed -n 's/^test_\([a-z0-9_]*\)() .*/\1/p' "$0"
        return
    fi
    started=
    temp_dir=$(mktemp -d)
    trap clean_up EXIT
    trap 'exit 1' INT TERM
    "test_$1"
}
