# The suites for pthread locks, under ThreadSanitizer and with the ordinary archives.
. tests/test.sh

export TSAN_OPTIONS=atexit_sleep_ms=0

# check_suite NAME
check_suite() {
    require_program gcc gcc
    require_program nm binutils
    [ -e "$BUILD/libst-hook.a" ] || skip 'needs glibc'
    ! nm "$BUILD/libst.a" | grep -Eq ' U __(asan|tsan)_init' || skip "needs a libst.a without sanitizers"
    gcc -g -fsanitize=thread -D_GNU_SOURCE -I. -Iflow -Ihook -pthread -o "$temp_dir/$1" \
        "tests/hook/$1.c" tests/test.c tests/support.c "$BUILD/libst-hook.a" "$BUILD/libst.a"
    T= EXCEPT= JOBS=2 sh tests/run "$temp_dir/$1"
}

test_the_lock_stress_test_has_no_races() {
    check_suite lock_stress_test
}

test_the_lock_parity_tests_have_no_races() {
    check_suite lock_test
}

run_suite "$@"
