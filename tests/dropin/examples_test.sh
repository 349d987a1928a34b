# The `server` and `proxy` of State Threads 1.9, unmodified, as Debian's libst-dev installs them.
. tests/test.sh

examples_directory=/usr/share/doc/libst-dev/examples
tools=$BUILD/tests/dropin

# The two ways to migrate a program. Each builds $program from NAME.c and an optional SOURCE.
# build_against_libst NAME [SOURCE]: recompiles it with this tree's st.h and libst.a.
build_against_libst() {
    compile_example "$1" "${2:-}" -I. "$BUILD/libst.a" -ldl -lpthread
}

# build_against_original NAME [SOURCE]: links it with State Threads 1.9, to run on our libst.so.1.
build_against_original() {
    compile_example "$1" "${2:-}" -I/usr/include /usr/lib/libst.so.1.9
    export LD_LIBRARY_PATH="$BUILD"
    ldd "$program" >"$temp_dir/libraries"
    expect_line "$BUILD/libst.so.1" "$temp_dir/libraries"
}

compile_example() {
    [ -e $examples_directory/server.c ] || skip 'needs libst-dev'
    [ -z "${EMULATOR:-}" ] || skip "needs libst-dev for this compiler"
    program=$temp_dir/$1 sources="$examples_directory/$1.c ${2:+$examples_directory/$2}"
    shift 2
    ${CC:-cc} -w ${EXTRA_CFLAGS:-} -o "$program" $sources "$@"
}

# Daemons are reparented, so they are identified by their executable, which is private to the test.
list_processes() {
    for process in /proc/[0-9]*; do
        [ ! "$process/exe" -ef "$program" ] || echo "${process#/proc/}"
    done
}

has_process_count() {
    [ "$(list_processes | wc -l)" = "$1" ]
}

# Sets $reserved_port to a free port.
reserve_port() {
    trap 'started="$started $(list_processes)"; clean_up' EXIT
    start_background "$tools/reserve_port" >"$temp_dir/port"
    wait_until test -s "$temp_dir/port"
    reserved_port=$(cat "$temp_dir/port")
}

run_quietly() {
    "$@" >/dev/null 2>&1
}

# has_log_count COUNT PATTERN
has_log_count() {
    [ "$(grep -c "$2" "$temp_dir/errors")" = "$1" ]
}

generate_load() {
    wait_until run_quietly "$tools/http_load_client" "$reserved_port" 1 1
    "$tools/http_load_client" "$reserved_port" 100 10
}

# check_single_process_server BUILD_FUNCTION
check_single_process_server() {
    $1 server error.c
    reserve_port
    start_background "$program" -i -b "127.0.0.1:$reserved_port" -t 4:64 2>"$temp_dir/errors"
    generate_load
    kill "$pid"
    wait "$pid"
    expect_line 'caught SIGTERM' "$temp_dir/errors"
    ! grep ERROR "$temp_dir/errors" || fail 'the server reported errors'
}

# It daemonizes, forks three workers after st_init(), and turns signals into writes to a pipe.
check_three_process_server() {
    $1 server error.c
    reserve_port
    "$program" -l "$temp_dir" -b "127.0.0.1:$reserved_port" -p 3 -S 2>"$temp_dir/warnings"
    generate_load
    wait_until has_log_count 3 'starting .* threads'
    watchdog=$(cat "$temp_dir/pid")

    kill -HUP "$watchdog"
    wait_until has_log_count 3 'process.*caught SIGHUP'

    kill -KILL "$(list_processes | grep -vx "$watchdog" | head -n 1)"
    wait_until has_log_count 4 'starting .* threads'
    generate_load

    kill "$watchdog"
    wait_until has_process_count 0
    has_log_count 3 'process.*caught SIGTERM' || fail "$(cat "$temp_dir/errors")"
    ! grep ERROR "$temp_dir/errors" || fail 'the server reported errors'
}

# check_proxy PROCESSES BUILD_FUNCTION: it daemonizes, and waits in st_poll() on both connections.
check_proxy() {
    $2 proxy
    reserve_port
    start_server "$temp_dir/log" "$BUILD/examples/echo" 127.0.0.1:0
    "$program" -l "127.0.0.1:$reserved_port" -r "$address" -p "$1" -S -a
    wait_until run_quietly "$BUILD/examples/echo_client" -c 1 -n 1 "127.0.0.1:$reserved_port"
    wait_until has_process_count "$1"
    for _ in 1 2; do
        "$BUILD/examples/echo_client" -c 100 -n 20 "127.0.0.1:$reserved_port" >"$temp_dir/out"
        expect_line '^requests: +2000,' "$temp_dir/out"
    done
    has_process_count "$1" || fail 'a proxy process exited'
}

test_rebuilt_server_in_one_process() { check_single_process_server build_against_libst; }
test_rebuilt_server_in_three_processes() { check_three_process_server build_against_libst; }
test_rebuilt_proxy_in_one_process() { check_proxy 1 build_against_libst; }
test_rebuilt_proxy_in_three_processes() { check_proxy 3 build_against_libst; }
test_original_server_in_one_process() { check_single_process_server build_against_original; }
test_original_server_in_three_processes() { check_three_process_server build_against_original; }
test_original_proxy_in_one_process() { check_proxy 1 build_against_original; }
test_original_proxy_in_three_processes() { check_proxy 3 build_against_original; }

run_suite "$@"
