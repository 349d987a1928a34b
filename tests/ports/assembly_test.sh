# The control-flow protection that md.S declares on each CPU, and its error on an unsupported CPU.
. tests/test.sh

# check_landing_pads CPU INSTRUCTION FEATURE: each function starts with INSTRUCTION, and the GNU
# property note lists only FEATURE.
check_landing_pads() {
    require_program clang-22 clang-22
    require_program llvm-objdump-22 llvm-22
    clang-22 --target="$1-linux-gnu" -c -o "$temp_dir/md.o" md.S
    llvm-readelf-22 -n "$temp_dir/md.o" >"$temp_dir/notes"
    expect_line "feature: $3\$" "$temp_dir/notes"
    llvm-objdump-22 -d "$temp_dir/md.o" | sed -n '/^[0-9a-f]* <st__md_/{n;p;}' >"$temp_dir/entries"
    expect_line "$2" "$temp_dir/entries"
    ! grep -Ev "$2" "$temp_dir/entries" || fail "a function does not start with $2"
}

test_x86_64_declares_branch_tracking_but_no_shadow_stack() {
    check_landing_pads x86_64 endbr64 IBT
}

test_aarch64_declares_only_branch_target_identification() {
    check_landing_pads aarch64 'bti.c' BTI
}

test_an_unsupported_cpu_reports_one_error() {
    ! MAKEFLAGS='' make -k -j4 BUILD="$temp_dir/build" CPPFLAGS='-U__x86_64__ -U__aarch64__ -U__riscv' \
        >"$temp_dir/out" 2>&1 || fail 'the build succeeded for an unsupported CPU'
    expect_line 'error.*x86-64, aarch64 and riscv64' "$temp_dir/out"
    [ "$(grep -c 'error:' "$temp_dir/out")" = 1 ] || fail "expected one error: $(cat "$temp_dir/out")"
}

run_suite "$@"
