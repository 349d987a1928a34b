# Which parts of the debugging code a program links from libst.a.
. tests/debug/support.sh

DUMP_SYMBOLS=' [Tt] (st_dump|st__dump_threads|st__wait_graph_build)$'

test_a_classic_program_links_no_dump_or_introspection_code() {
    build_program gcc classic_program.c
    nm "$program" >"$temp_dir/symbols"
    expect_line ' [Tt] st_thread_create$' "$temp_dir/symbols"
    expect_no_line "$DUMP_SYMBOLS" "$temp_dir/symbols"
    expect_no_line ' [Tt] (st_get_stats|st_thread_setname)$' "$temp_dir/symbols"
}

test_a_classic_program_reports_a_stack_overflow() {
    build_program gcc classic_program.c
    ulimit -c 0
    ! "$program" overflow 2>"$temp_dir/out" || fail "the program survived a stack overflow"
    expect_lines_in_order "$temp_dir/out" '^st: stack overflow in thread 2' ' recurse.* times$'
}

test_a_classic_program_applies_st_watchdog_ms_after_a_fork() {
    build_program gcc classic_program.c
    # The program blocks until its standard input ends.
    wait_until grep -qs ' read_until_eof' "$temp_dir/out" |
        ST_WATCHDOG_MS=20 "$program" stall 2>"$temp_dir/out"
    expect_lines_in_order "$temp_dir/out" '^st: stall: thread 2 .* blocked' ' read_until_eof'
}

test_st_dump_on_signal_alone_links_the_dump_code() {
    build_program gcc classic_program.c -Wl,--undefined=st_dump_on_signal
    [ "$(nm "$program" | grep -Ec "$DUMP_SYMBOLS")" = 3 ] || fail "expected all of $DUMP_SYMBOLS"
}

run_suite "$@"
