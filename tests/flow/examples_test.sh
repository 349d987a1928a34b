# The graph example, and echo on several VPs.
. tests/test.sh

# run_example NAME ARGUMENT...
run_example() {
    name=$1
    shift
    ${EMULATOR:-} "$BUILD/examples/$name" "$@" >"$temp_dir/out" 2>"$temp_dir/err"
}

test_graph_runs_its_nodes_in_order() {
    run_example graph -t 60000 10 1000
    printf '%s\n' 'timer: done' 'low: fetching' 'high: fetching' 'low: 10' 'high: 1000' 'primes: 164' |
        diff - "$temp_dir/out"
}

test_graph_cancels_what_depends_on_a_failure() {
    ! run_example graph -t 60000 ten 1000 || fail 'it succeeded'
    expect_line '^high: 1000$' "$temp_dir/out"
    expect_line 'low: Bad message' "$temp_dir/err"
    expect_line 'primes: Operation cancel' "$temp_dir/err"
}

test_graph_abandons_a_long_computation() {
    ! run_example graph -t 300 1 999999999 || fail 'it succeeded'
    expect_line 'primes: Operation cancel' "$temp_dir/err"
}

test_usage_is_explained() {
    run_example graph --help
    expect_line '^usage: graph' "$temp_dir/out"
    ! run_example graph 1 || fail 'graph accepted one number'
    expect_line 'give both' "$temp_dir/err"
    ! run_example echo -j 0 :0 || fail 'echo accepted no VPs'
    expect_line '-j must be a number' "$temp_dir/err"
}

has_epoll_count() {
    [ "$(ls -l "/proc/$pid/fd" | grep -c eventpoll)" -ge "$1" ]
}

test_echo_serves_on_several_vps_and_stops_them_all() {
    start_server "$temp_dir/log" ${EMULATOR:-} "$BUILD/examples/echo" -j 3 127.0.0.1:0
    wait_until has_epoll_count 3
    run_example echo_client -c 50 -n 20 "$address"
    expect_line '^requests: +1000,' "$temp_dir/out"
    kill "$pid"
    wait "$pid"
}

run_suite "$@"
