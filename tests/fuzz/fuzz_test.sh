# A few seconds of `make fuzz`, from a fixed seed.
. tests/test.sh

test_no_fuzzer_finds_a_crash() {
    require_program clang-22 clang-22
    echo 'int LLVMFuzzerTestOneInput(void) { return 0; }' |
        clang-22 -fsanitize=fuzzer,address -xc -o "$temp_dir/probe" - || skip 'needs libclang-rt-22-dev'
    MAKEFLAGS='' make -s -j2 fuzz BUILD="$BUILD" FUZZ_SECONDS=3 FUZZ_OPTIONS=-seed=1 \
        >"$temp_dir/log" 2>&1 || fail "$(cat "$temp_dir/log")"
    set -- tests/*/*_fuzz.c
    [ "$(grep -c '^stat::number_of_executed_units: *[1-9]' "$temp_dir/log")" = $# ] ||
        fail "not every fuzzer ran: $(cat "$temp_dir/log")"
}

run_suite "$@"
