# The compilers that build libst, and the language standards that its public headers support.
. tests/test.sh

# check_public_headers COMPILER LANGUAGE STANDARD: compiles each header alone, then all together.
check_public_headers() {
    require_program "$1" "$1"
    headers=$(echo st.h ./*/st_*.h)
    for group in $headers "$headers"; do
        printf '#include <%s>\n' $(basename -a $group) |
            "$1" -x "$2" -std="$3" -pedantic-errors -Wall -Wextra -Werror -fsyntax-only \
                $(dirname $headers | sed 's/^/-I/') - || fail "$1 -std=$3 rejects $group"
    done
}

test_headers_compile_as_c89_with_gcc() { check_public_headers gcc c c89; }
test_headers_compile_as_c23_with_gcc() { check_public_headers gcc c c23; }
test_headers_compile_as_cxx98_with_gcc() { check_public_headers g++ c++ c++98; }
test_headers_compile_as_cxx26_with_gcc() { check_public_headers g++ c++ c++26; }
test_headers_compile_as_c89_with_clang() { check_public_headers clang-22 c c89; }
test_headers_compile_as_c23_with_clang() { check_public_headers clang-22 c c23; }
test_headers_compile_as_cxx98_with_clang() { check_public_headers clang++-22 c++ c++98; }
test_headers_compile_as_cxx26_with_clang() { check_public_headers clang++-22 c++ c++26; }

# expect_version_error COMPILER MACRO VERSION: builds with the version macro MACRO set to VERSION.
expect_version_error() {
    require_program "$1" "$1"
    ! MAKEFLAGS='' make -k -j4 BUILD="$temp_dir/build" CC="$1 -U$2 -D$2=$3" >"$temp_dir/out" 2>&1 ||
        fail "the build succeeded with $2=$3"
    expect_line 'error.*requires GCC 16 or clang 22' "$temp_dir/out"
    [ "$(grep -c 'error:' "$temp_dir/out")" = 1 ] || fail "expected one error: $(cat "$temp_dir/out")"
}

test_an_older_gcc_reports_one_error() { expect_version_error gcc __GNUC__ 15; }
test_an_older_clang_reports_one_error() { expect_version_error clang-22 __clang_major__ 21; }

run_suite "$@"
