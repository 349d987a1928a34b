# The ordinary libst.a, under a program's sanitizers and under valgrind.
. tests/debug/support.sh

export TSAN_OPTIONS=atexit_sleep_ms=0

# expect_silent_success COMMAND...: COMMAND must succeed without output.
expect_silent_success() {
    "$@" >"$temp_dir/out" 2>&1 || fail "status $?: $(head -n 50 "$temp_dir/out")"
    expect_no_line . "$temp_dir/out"
}

# expect_failure COMMAND...: COMMAND must fail; its output goes to the file $out.
expect_failure() {
    out=$temp_dir/out
    ! "$@" >"$out" 2>&1 || fail "nothing was reported: $(cat "$out")"
}

check_both_exit_modes() {
    expect_silent_success "$program" 400 return
    expect_silent_success "$program" 1 exit-in-a-thread
}

check_address_sanitizer_is_silent() {
    build_program "$1" correct_program.cc -fsanitize=address,undefined
    for fake_stacks in 0 1; do
        export ASAN_OPTIONS=detect_stack_use_after_return=$fake_stacks
        check_both_exit_modes
    done
}

test_gccs_address_sanitizer_reports_nothing_for_a_correct_program() {
    check_address_sanitizer_is_silent g++
}

test_clangs_address_sanitizer_reports_nothing_through_the_shared_library() {
    use_the_shared_library
    check_address_sanitizer_is_silent clang++-22
}

test_leak_sanitizer_alone_reports_nothing() {
    build_program g++ correct_program.cc -fsanitize=leak
    check_both_exit_modes
}

test_gccs_thread_sanitizer_reports_nothing_even_past_its_limit_of_threads() {
    build_program g++ correct_program.cc -fsanitize=thread
    expect_silent_success "$program" 9000 return
}

test_clangs_thread_sanitizer_reports_nothing() {
    build_program clang++-22 correct_program.cc -fsanitize=thread
    check_both_exit_modes
}

test_no_signal_is_lost_under_thread_sanitizer() {
    for compiler in gcc clang-22; do
        build_program $compiler signal_stress.c -fsanitize=thread
        expect_silent_success "$program"
    done
}

# The frames of a report are right only if no switch has left a call unmatched by its return.
check_thread_sanitizer_inside_the_library() {
    build_program "$1" debuggee.c -fsanitize=thread
    library=$temp_dir/build/libst.a
    MAKEFLAGS= make -s CC="$1" BUILD="$temp_dir/build" CFLAGS="$3 -g1 -fsanitize=thread" "$library"
    build_program "$1" debuggee.c -fsanitize=thread
    expect_failure "$program" race
    expect_lines_in_order "$out" '#0 write_byte' '#1 write_shared_byte' '#2 thread_main' \
        "'left'.* created by"
    expect_no_line '#[2-9][0-9] ' "$out"
    expect_line 'reported 1 warnings' "$out"
    build_program "$2" correct_program.cc -fsanitize=thread
    expect_silent_success "$program" 1100 exit-in-a-thread
}

test_gccs_thread_sanitizer_can_be_built_into_the_library() {
    check_thread_sanitizer_inside_the_library gcc g++ -O1
}

test_clangs_thread_sanitizer_can_be_built_into_the_library() {
    check_thread_sanitizer_inside_the_library clang-22 clang++-22 -O0
}

test_valgrind_reports_nothing() {
    require_program valgrind valgrind
    build_program g++ correct_program.cc
    expect_silent_success valgrind -q --leak-check=full --error-exitcode=9 "$program" 300 \
        exit-in-a-thread
}

check_use_after_free() {
    expect_lines_in_order "$out" "$1" ' write_byte' ' serve_session' ' thread_main' \
        ' close_session' ' thread_main' ' open_session' ' serve_session'
    expect_no_line 'idle_thread|wait_forever' "$out"
}

check_four_leaks() {
    for size in 001 002 003 004; do
        expect_line "(leak of 1|== 1,)$size byte" "$out"
    done
    expect_lines_in_order "$out" ' leak_block ' ' leak_and_exit'
}

test_address_sanitizer_reports_faults_with_their_true_stacks() {
    build_program gcc debuggee.c -fsanitize=address -fno-omit-frame-pointer
    export ASAN_OPTIONS=fast_unwind_on_malloc=0
    expect_failure "$program" use-after-free
    check_use_after_free heap-use-after-free
    unset ASAN_OPTIONS
    expect_failure "$program" overrun
    expect_lines_in_order "$out" stack-buffer-overflow ' write_byte' ' overrun_after_a_wait' \
        "'line'.*overflows"
    expect_failure "$program" leak
    check_four_leaks
}

test_leak_sanitizer_alone_reports_leaks() {
    build_program gcc debuggee.c -fsanitize=leak
    export LSAN_OPTIONS=fast_unwind_on_malloc=0
    expect_failure "$program" leak
    check_four_leaks
}

test_thread_sanitizer_reports_a_race_between_vps_with_true_stacks_and_names() {
    for compiler in gcc clang-22; do
        build_program $compiler debuggee.c -fsanitize=thread
        expect_failure "$program" race
        expect_lines_in_order "$out" 'data race' '#0 write_byte' '#1 write_shared_byte' \
            'Previous write' '#0 write_byte' '#1 write_shared_byte'
        expect_line "Thread T[0-9]+ 'left'" "$out"
        expect_no_line 'idle_thread|wait_forever' "$out"
    done
}

test_valgrind_reports_faults_with_their_true_stacks() {
    require_program valgrind valgrind
    build_program gcc debuggee.c -O0
    expect_failure valgrind -q --error-exitcode=9 "$program" use-after-free
    check_use_after_free 'Invalid write'
    expect_no_line '\?\?\?' "$out"
    expect_failure valgrind -q --leak-check=full --error-exitcode=9 "$program" leak
    check_four_leaks
}

run_suite "$@"
