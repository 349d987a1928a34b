# Helpers for the suites that build a program and examine it with an external tool.
. tests/test.sh

# build_program COMPILER SOURCE FLAG...: makes $program, linked with the already built library.
build_program() {
    compiler=$1 source=$2
    shift 2
    require_program "$compiler" "$compiler"
    require_program nm binutils
    ! nm "$BUILD/libst.a" | grep -Eq ' U __(asan|tsan)_init' || skip \
        "needs a libst.a without sanitizers"
    program=$temp_dir/program
    echo 'int main(void) { return 0; }' | "$compiler" "$@" -xc -o "$program" - 2>/dev/null ||
        skip "needs $compiler's libraries for $*"
    case $source in
    *.cc) standard=c++23 ;;
    *) standard=c23 ;;
    esac
    "$compiler" -std=$standard -g -O1 -D_GNU_SOURCE -I. -Iflow -pthread "$@" -o "$program" \
        "tests/debug/$source" \
        "$BUILD/obj/tests/debug/borrowed_stack.o" "${library:-$BUILD/libst.a}"
}

use_the_shared_library() {
    library=$BUILD/libst.so.1
    export LD_LIBRARY_PATH="$BUILD"
}

# expect_lines_in_order FILE PATTERN...: the patterns match lines of FILE, in this order.
expect_lines_in_order() {
    file=$1 line=0
    shift
    for pattern; do
        found=$(tail -n "+$((line + 1))" "$file" | grep -Enm 1 -- "$pattern") ||
            fail "no line after line $line matches '$pattern' in: $(cat "$file")"
        line=$((line + ${found%%:*}))
    done
}

# expect_no_line PATTERN FILE
expect_no_line() {
    ! grep -Eq -- "$1" "$2" || fail "a line matches '$1' in: $(cat "$2")"
}
