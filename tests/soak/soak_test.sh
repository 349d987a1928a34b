# A few seconds of `make soak`.
. tests/test.sh

test_servers_keep_their_invariants_under_fault_injection() {
    "$BUILD/tests/soak/soak" 3 1 '^(echo|proxy|hello|live|chaos)'
}

test_the_tls_proxy_keeps_its_invariants_under_fault_injection() {
    [ -e "$BUILD/tests/tls/certificates/stamp" ] || skip "needs libssl-dev and openssl"
    "$BUILD/tests/soak/soak" 2 1 ^tls
}

run_suite "$@"
