# Tests of the examples' command lines and compiler flags, and of `make run`.
. tests/test.sh

examples=$BUILD/examples

# expect_rejection PATTERN EXAMPLE ARGUMENT...
expect_rejection() {
    pattern=$1 program=$2
    shift 2
    ! ${EMULATOR:-} "$examples/$program" "$@" >"$temp_dir/out" 2>"$temp_dir/err" ||
        fail "$program accepted: $*"
    expect_line "$pattern" "$temp_dir/err"
    [ ! -s "$temp_dir/out" ] || fail "$program printed: $(cat "$temp_dir/out")"
}

# expect_echo_at ADDRESS PATTERN: echo and prefork listen on ADDRESS, and reply.
expect_echo_at() {
    for program in echo prefork; do
        start_server "$temp_dir/$program.log" ${EMULATOR:-} "$examples/$program" "$1"
        expect_line "^listening on $2:[1-9][0-9]*\$" "$temp_dir/$program.log"
        ${EMULATOR:-} "$examples/echo_client" -c 20 -n 5 "$address" >"$temp_dir/out"
        expect_line '^requests: +100,' "$temp_dir/out"
        kill "$pid"
        wait "$pid"
    done
}

test_help_goes_to_standard_output() {
    for program in echo prefork echo_client; do
        ${EMULATOR:-} "$examples/$program" --help >"$temp_dir/out"
        expect_line "^usage: $program .*HOST:PORT" "$temp_dir/out"
    done
}

test_invalid_arguments_are_reported() {
    for program in echo prefork; do
        for address in 80 ::1:80 '[::1]' '[::1:80' '[::1]80'; do
            expect_rejection 'is not (HOST|\[HOST\]):PORT' $program "$address"
        done
        expect_rejection 'the address is empty' $program ''
        for address in 127.0.0.1: 127.0.0.1:65536 127.0.0.1:-1 :80x; do
            expect_rejection 'the port must be a number' $program "$address"
        done
        expect_rejection 'unexpected argument' $program :0 :0
        expect_rejection '^usage' $program --bogus
        expect_rejection '-t must be a number' $program -t soon :0
    done
    expect_rejection '-p must be a number' prefork -p 0 :0
}

test_a_port_in_use_is_refused() {
    start_server "$temp_dir/log" ${EMULATOR:-} "$examples/echo" 127.0.0.1:0
    expect_rejection "cannot listen on $address: Address (already )?in use" prefork "$address"
}

test_a_host_name_resolves_to_its_ipv4_address() {
    grep -qsw localhost /etc/hosts || skip 'needs netbase, or localhost in /etc/hosts'
    expect_echo_at localhost:0 '127\.0\.0\.1'
}

test_a_bracketed_ipv6_address_is_accepted() {
    grep -qs ' lo$' /proc/net/if_inet6 || skip 'needs IPv6 on loopback'
    expect_echo_at '[::1]:0' '\[::1\]'
}

test_run_fits_a_limit_of_1024_descriptors() {
    ulimit -n 1024
    sh examples/run.sh "$examples" -n 2 >"$temp_dir/out"
    expect_line '^connections: +992$' "$temp_dir/out"
    expect_line '^requests per second: +[1-9]' "$temp_dir/out"
    expect_line '^server memory: +[1-9][0-9]* KiB' "$temp_dir/out"
}

# -std=gnu23 is GCC 16's default. pkg-config adds only include directories.
test_examples_compile_without_feature_test_macros() {
    for source in examples/*.c examples/live/*.c; do
        [ -e "$BUILD/obj/${source%.c}.o" ] || continue # its library is not installed
        ${CC:-cc} -std=gnu23 -Werror -fsyntax-only -I. -Iflow -Inet -Ihttp -Itls -Ihook "$source"
    done
}

run_suite "$@"
