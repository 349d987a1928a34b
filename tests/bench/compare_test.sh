# The benchmark driver's statistics and pass/fail results, on commands that print fixed values.
. tests/test.sh

# run_compare < ROWS
run_compare() {
    require_program taskset util-linux
    mkdir -p "$temp_dir/layer" "$temp_dir/bench"
    echo "${environment:-Peers: b 1.0.}" >"$temp_dir/bench/environment.txt"
    cat >"$temp_dir/layer/rows.sh"
    BUILD=$temp_dir B=${row_filter:-} ROUNDS=3 sh bench/compare "$temp_dir/layer/rows.sh" >"$temp_dir/out" 2>&1
}

test_medians_are_checked_against_each_kind_of_target() {
    printf '100\n9\n10\n' >"$temp_dir/figures"
    run_compare <<'ROWS'
row cost ns Cost
add_contender a "head -n 1 $BUILD/figures && sed -i 1d $BUILD/figures"
peer b - 'echo 25'
target a beats 2 b
target a beats 3 b
target b within 2 a
target a under 10
row rate MB/s Rate
add_contender a 'echo 300'
peer b - 'echo 100'
target a beats 3 b
ROWS
    expect_line 'a: 10.0 ns . b: 25.0 ns . 2.50x as fast . 2x . met' "$temp_dir/out"
    expect_line '2.50x as fast . 3x . missed' "$temp_dir/out"
    expect_line '2.50 times the cost . at most 2 times the cost . missed' "$temp_dir/out"
    expect_line 'at most 10 ns . met' "$temp_dir/out"
    expect_line '^layer/rate.Rate.MB/s.a.300.b.100.3.3x.met.-$' "$temp_dir/bench/results.tsv"
}

test_a_missing_peer_is_reported_and_unselected_rows_are_skipped() {
    row_filter=layer/one
    run_compare <<'ROWS'
row one ns One
add_contender a 'echo 1'
peer b b-dev "$BUILD/absent"
target a beats 2 b
row two ns Two
add_contender a false
ROWS
    expect_line 'no peer' "$temp_dir/out"
    expect_line '^Not installed: b \(b-dev\)' "$temp_dir/out"
}

test_a_failed_command_produces_no_measurement() {
    ! run_compare <<'ROWS' || fail 'bench/compare succeeded although a command exited with status 3'
row one ns One
add_contender a 'echo 1; exit 3'
target a under 2
ROWS
    expect_line '\| failed \|' "$temp_dir/out"
}

# Publishes to $page, which it resets first.
run_publish() {
    page=$temp_dir/docs/performance.md
    mkdir -p "$temp_dir/docs"
    printf '%s\n' before '<!-- table, written by make bench -->' stale '<!-- end of table -->' after >"$page"
    (script=$PWD/bench/publish && cd "$temp_dir" && BUILD=. sh "$script" >out)
}

# expect_no_update REASON_PATTERN
expect_no_update() {
    run_publish
    expect_line "is not updated: $1" "$temp_dir/out"
    expect_line '^stale$' "$page"
}

# run_one_of_two_rows NAME [PEER_COMMAND]
run_one_of_two_rows() {
    row_filter=$1
    run_compare <<ROWS
row one ns One
add_contender static 'echo 1'
peer b b-dev '${2:-echo 2}'
show_ratio static b
row two ns Two
add_contender static 'echo 4'
peer b b-dev 'echo 2'
peer baseline - 'echo 1'
show_ratio static b
show_ratio static baseline
ROWS
}

test_the_page_merges_static_and_shared_results_and_keeps_its_text() {
    run_compare <<'ROWS'
row one ns 'A & B'
add_contender static 'echo 1000'
add_contender shared 'echo 2000'
peer b b-dev 'echo 3000'
target static under 5000
target static beats 2 b
target shared beats 2 b
show_ratio static b
ROWS
    run_publish
    expect_line '^\| A & B \| 1,000 / 2,000 ns \| b: 3,000 \| 3.00 / 1.50 \|$' "$page"
    [ "$(grep -x '[a-z][a-z]*' "$page" | xargs)" = 'before after' ] || fail "$(cat "$page")"
    expect_line '^No ratio to a peer is below' "$page"
    expect_line 'A &amp; B' "$temp_dir/docs/performance.svg"
    expect_line '>1.50<' "$temp_dir/docs/performance.svg"
}

test_rows_from_separate_runs_are_published_in_their_declared_order() {
    run_one_of_two_rows two
    expect_no_update 'row layer/one has not run'
    run_one_of_two_rows one
    run_publish
    expect_line '^Peers: b 1.0. Rounds: 3.$' "$page"
    [ "$(grep -oE '^\| (One|Two)' "$page" | xargs)" = '| One | Two | Two' ] || fail "$(cat "$page")"
    expect_line '^\| Two \| b \| 0.50 \|$' "$page"
}

test_incomplete_or_mismatched_results_are_not_published() {
    run_one_of_two_rows two
    run_one_of_two_rows one 'exit 127'
    expect_no_update 'a peer of row layer/one is not installed'
    ! run_one_of_two_rows one 'exit 3' || fail 'bench/compare ignored exit status 3'
    expect_no_update 'row layer/one failed'
    environment='Peers: b 2.0.'
    run_one_of_two_rows one
    expect_no_update 'row layer/two ran with .Peers: b 1.0'
}

run_suite "$@"
