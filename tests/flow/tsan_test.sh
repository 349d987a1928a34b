# The suites that use several OS threads, under ThreadSanitizer and with the ordinary libst.a.
. tests/test.sh

export TSAN_OPTIONS=atexit_sleep_ms=0

# check_suite NAME [REGEX]
check_suite() {
    require_program gcc gcc
    require_program nm binutils
    ! nm "$BUILD/libst.a" | grep -Eq ' U __(asan|tsan)_init' || skip "needs a libst.a without sanitizers"
    gcc -g -fsanitize=thread -D_GNU_SOURCE -I. -Iflow -pthread -o "$temp_dir/$1" \
        "tests/flow/$1.c" tests/test.c tests/support.c "$BUILD/libst.a"
    T=${2:-} EXCEPT= JOBS=2 sh tests/run "$temp_dir/$1"
}

test_several_vps_have_no_races() {
    check_suite vp_group_test
}

test_offloading_has_no_races() {
    check_suite offload_test
}

test_stress_tests_across_os_threads_have_no_races() {
    check_suite race_test 'shared|job'
}

run_suite "$@"
