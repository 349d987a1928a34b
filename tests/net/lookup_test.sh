# The lookup example and the system's resolver, against dnsmasq. Each test has a network of its own
# with only loopback, and its own /etc/resolv.conf, so that no query can leave it.
. tests/test.sh

lookup() {
    ${EMULATOR:-} "$BUILD/examples/lookup" "$@" >"$temp_dir/out" 2>"$temp_dir/err"
}

# isolate TEST: runs the test again inside new namespaces, where this starts the name server.
isolate() {
    if [ -z "${ISOLATED:-}" ]; then
        PATH=$PATH:/usr/sbin:/sbin
        require_program dnsmasq dnsmasq-base
        require_program ip iproute2
        namespaces='unshare --net --mount'
        [ "$(id -u)" = 0 ] || namespaces="$namespaces --map-root-user"
        $namespaces true || skip 'needs permission to make namespaces'
        ISOLATED=1 $namespaces sh "$0" "$1"
        exit
    fi
    ip link set lo up
    printf 'nameserver 127.0.0.1\noptions timeout:30 attempts:1\n' >"$temp_dir/resolv.conf"
    echo 'hosts: files dns' >"$temp_dir/nsswitch.conf"
    echo '192.0.2.9 filed.test' >"$temp_dir/hosts"
    for file in resolv.conf nsswitch.conf hosts; do
        [ ! -e /etc/$file ] || mount --bind "$temp_dir/$file" /etc/$file
    done
    # glibc queries nscd first, which runs outside these namespaces.
    [ ! -d /var/run/nscd ] || mount -t tmpfs none /var/run/nscd

    # Names under silent.test are forwarded to a port that never answers.
    start_background dnsmasq --no-daemon --conf-file=/dev/null --no-resolv --no-hosts \
        --listen-address=127.0.0.1 --bind-interfaces --local=/test/ \
        --server='/silent.test/127.0.0.1#9' --host-record=four.test,192.0.2.1 \
        --host-record=both.test,192.0.2.2,2001:db8::2 --cname=alias.test,four.test \
        --address=/many.test/192.0.2.3 --local=/many.test/ 2>"$temp_dir/dnsmasq.log"
    wait_until lookup four.test
}

test_names_come_from_dns_and_the_hosts_file() {
    isolate names_come_from_dns_and_the_hosts_file
    lookup four.test both.test ALIAS.test:80 filed.test ::1
    expect_line '^four\.test 192\.0\.2\.1$' "$temp_dir/out"
    expect_line '^both\.test (192\.0\.2\.2 2001:db8::2|2001:db8::2 192\.0\.2\.2)$' "$temp_dir/out"
    expect_line '^ALIAS\.test:80 192\.0\.2\.1:80$' "$temp_dir/out"
    expect_line '^filed\.test 192\.0\.2\.9$' "$temp_dir/out"
    expect_line '^::1 ::1$' "$temp_dir/out"

    lookup $(seq -f 'n%g.many.test' 300)
    [ "$(grep -c ' 192\.0\.2\.3$' "$temp_dir/out")" = 300 ] || fail 'some names were not answered'
}

test_failing_lookups_delay_no_others() {
    isolate failing_lookups_delay_no_others
    start_time=$(date +%s)
    ! lookup -t 1 $(seq -f 'n%g.silent.test' 40) none.test 1.2.3 four.test || fail 'exit status 0'
    [ $(($(date +%s) - start_time)) -lt 25 ] || fail 'the names were not resolved concurrently'
    expect_line '^four\.test 192\.0\.2\.1$' "$temp_dir/out"
    expect_line "no host is named 'none\.test'" "$temp_dir/err"
    expect_line "'1\.2\.3' is not an IPv4 address" "$temp_dir/err"
    [ "$(grep -c 'silent.test: timed out$' "$temp_dir/err")" = 40 ] || fail "$(cat "$temp_dir/err")"
}

test_no_argument_prints_usage() {
    ! lookup || fail 'exit status 0 without arguments'
    expect_line '^usage: lookup' "$temp_dir/err"
}

run_suite "$@"
