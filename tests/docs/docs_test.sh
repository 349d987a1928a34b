# The documentation's code compiles, and its API names and links resolve.
. tests/test.sh

pages=$(echo README.md CHANGELOG.md docs/*.md bench/README.md)
headers=$(echo st.h ./*/st_*.h)

# Writes each C code block that defines main() to $temp_dir, named after its page and line.
extract_programs() {
    awk -v output_directory="$temp_dir" '
        /^```/ && file {
            if (text ~ /\nint main\(/) printf "%s", text >file
            file = ""
        }
        file { text = text $0 "\n" }
        /^```c$/ {
            page = FILENAME
            gsub(/.*\/|\.md$/, "", page)
            file = output_directory "/" page "-" FNR ".c"
            text = ""
        }' $pages
}

# build_program FILE LIBRARY...
build_program() {
    ${CC:-cc} -Wall -Werror $(dirname $headers | sed 's/^/-I/') -o "$temp_dir/program" "$@" \
        "$BUILD/libst.a" -pthread ${EXTRA_CFLAGS:-}
}

test_programs_that_need_only_libst_build() {
    extract_programs
    programs=$(grep -L 'st_tls\.h' "$temp_dir"/*.c || true)
    [ -n "$programs" ] || fail "the documentation contains no program that needs only libst"
    for program in $programs; do
        build_program "$program"
    done
}

test_programs_that_use_tls_build() {
    [ -e "$BUILD/libst-tls.a" ] || skip "needs libssl-dev"
    extract_programs
    programs=$(grep -l 'st_tls\.h' "$temp_dir"/*.c) || fail "the documentation contains no program that includes st_tls.h"
    for program in $programs; do
        build_program "$program" "$BUILD/libst-tls.a" -lssl -lcrypto
    done
}

test_the_handlers_on_the_http_page_compile() {
    {
        printf '#include <%s.h>\n' errno fcntl stdio unistd st_tls
        awk '/^```/ { in_code_block = 0 } in_code_block; /^```c$/ { in_code_block = 1 }' docs/http.md
    } >"$temp_dir/page.c"
    expect_line st_http_upgrade "$temp_dir/page.c"
    ${CC:-cc} -Wall -Wextra -Werror -Wno-unused -Wno-unused-parameter -Itls -Ihttp -Inet -I. \
        -fsyntax-only "$temp_dir/page.c"
}

test_each_public_name_in_the_documentation_is_declared() {
    grep -ohE '\b(st|ST)_[A-Za-z][A-Za-z0-9_]*[A-Za-z0-9]\b' $pages | sort -u >"$temp_dir/used"
    { grep -ohE '\b(st|ST)_\w+' $headers && basename -s .h $headers && echo ST_PRIVATE; } |
        sort -u >"$temp_dir/declared"
    unknown=$(comm -23 "$temp_dir/used" "$temp_dir/declared")
    [ -z "$unknown" ] || fail "no public header declares:" $unknown
}

test_each_link_resolves_to_a_file_and_a_heading() {
    for page in $pages; do
        for link in $(grep -oE '\]\([^): ]+\)' "$page" | tr -d '()]'); do
            file=$(dirname "$page")/${link%%#*}
            [ -n "${link%%#*}" ] || file=$page
            [ -e "$file" ] || fail "$page has a broken link: $link"
            [ "$link" = "${link%%#*}" ] ||
                sed -n 's/^##* //p' "$file" | tr 'A-Z ' 'a-z-' | tr -cd 'a-z0-9_\n-' |
                grep -qx -- "${link#*#}" || fail "$page has a broken link: $link"
        done
    done
}

run_suite "$@"
