# tools/st-gdb.py, in the real gdb, on debuggee.c's scenario "hang", which ends in abort().
. tests/debug/support.sh

# run_gdb GDB_ARGUMENT...: writes gdb's output to the file $out.
run_gdb() {
    require_program gdb gdb
    out=$temp_dir/out
    gdb -nx -batch -iex 'set debuginfod enabled off' -x tools/st-gdb.py "$@" >"$out" 2>&1 || true
    expect_no_line 'Python Exception|Traceback|corrupt stack' "$out"
}

check_threads() {
    expect_lines_in_order "$out" '^VP of OS thread' \
        '^  1 +- +waiting +\(primordial\) +join thread 7$' \
        '^  2 +reader +waiting +read_request +read fd 42$' \
        '^  3 +holder +waiting +lock_and_wait +condition 0x' \
        '^  4 +locker +waiting +lock_and_wait +mutex 0x[0-9a-f]+ held by thread 3 "holder"$' \
        '^  6 +zombie +zombie' \
        '^\* 7 +- +running +abort_if_null$' \
        '^VP of OS thread' ' remote '
}

check_backtraces() {
    expect_lines_in_order "$out" \
        '^thread 1, waiting join' '^#0  ' '^#[0-9]+ .*main \(argc=.* at .*debuggee.c:[0-9]+$' \
        '^thread 2 "reader"' '^#0  ' ' read_request \(netfd=.* at .*debuggee.c:[0-9]+$' \
        ' thread_main ' ' st__md_start ' \
        '^thread 5 "generator"' ' wait_forever ' ' call_on_borrowed_stack ' ' call_generator ' \
        '^thread 6 "zombie"' '^No stack' \
        '^thread 7, running' 'abort ' ' abort_if_null ' ' st__md_start ' \
        '"remote"' ' run_second_vp '
    expect_no_line '\?\? \(\)$|Backtrace stopped' "$out"
}

test_a_live_process_is_shown_and_can_continue() {
    build_program gcc debuggee.c
    run_gdb -ex 'break abort_if_null if !arg' -ex 'run hang' -ex 'st bt 2 -full' -ex continue \
        -ex 'st threads' -ex 'st bt all' "$program"
    expect_lines_in_order "$out" 'request = "marker' SIGABRT
    check_threads
    check_backtraces
}

test_a_process_that_is_stopped_in_main_is_shown_through_the_shared_library() {
    use_the_shared_library
    build_program gcc debuggee.c -O0
    run_gdb -ex 'break st_thread_join' -ex 'run hang' -ex return -ex finish -ex 'st bt 2' "$program"
    expect_lines_in_order "$out" 'Run till exit|^main |in main ' '^thread 2' ' read_request ' \
        ' thread_main '
}

test_a_core_file_from_gcore_is_shown() {
    build_program gcc debuggee.c
    run_gdb -ex 'run hang' -ex "gcore $temp_dir/core" "$program"
    run_gdb -ex 'st threads' -ex 'st bt all' "$program" "$temp_dir/core"
    check_threads
    check_backtraces
}

test_a_core_file_from_st_core_has_every_stack() {
    build_program gcc debuggee.c
    export MANY_THREADS=1
    run_gdb -ex 'run hang' -ex "st core $temp_dir/core" "$program"
    run_gdb -ex 'st bt 306' "$program" "$temp_dir/core"
    expect_lines_in_order "$out" '^thread 306 "idle_thread"' ' wait_forever ' ' idle_thread '
}

test_threads_and_selects_that_share_a_channels_queue_show_one_object() {
    build_program gcc debuggee.c
    run_gdb -ex 'run queue' -ex 'st threads' "$program"
    queue=$(sed -n 's/.* selector .* select \(0x[0-9a-f]*\),.*/\1/p' "$out")
    expect_lines_in_order "$out" " first .* receive $queue\$" " last .* receive $queue\$"
}

test_a_count_applies_to_all_of_a_threads_stacks_together() {
    build_program gcc debuggee.c
    run_gdb -ex 'run hang' -ex 'st bt 5 2' -ex 'st bt 5 -2' -ex 'st bt 5 -nonsense' "$program"
    expect_lines_in_order "$out" '^#0 ' '^#1 ' '^thread 5' ' thread_main ' ' st__md_start ' \
        '^st: .*nonsense'
    [ "$(grep -c '^#' "$out")" = 4 ] || fail "not four frames: $(cat "$out")"
}

test_usage_errors_and_missing_debug_information_are_explained() {
    build_program gcc debuggee.c
    run_gdb -ex 'st threads' -ex 'break main' -ex 'run hang' -ex 'st threads' -ex continue \
        -ex 'st bt' -ex 'st bt 99' "$program"
    expect_lines_in_order "$out" 'no process' 'no VP' '^Usage: st bt' 'no thread 99'
    strip -g "$program"
    run_gdb -ex 'run hang' -ex 'st threads' "$program"
    expect_line 'no debug information for libst' "$out"
}

test_libcs_backtrace_ends_at_the_threads_entry() {
    build_program gcc debuggee.c
    "$program" trace >"$temp_dir/out"
    expect_line '^3 frames$' "$temp_dir/out"
}

run_suite "$@"
