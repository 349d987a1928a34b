#!/bin/sh
# Generates the certificates for tests and benchmarks in the given directory: NAME.crt and NAME.key.
set -eu

rm -rf "$1"
mkdir -p "$1"
cd "$1"
: >index
cat >config <<'END'
[req]
distinguished_name = anything
[ca]
default_ca = issuer
[issuer]
database = index
new_certs_dir = .
serial = serial
default_md = sha256
policy = anything
copy_extensions = copy
[anything]
commonName = supplied
END

run_quietly() {
    "$@" >log 2>&1 || { cat log >&2 && exit 1; }
}

# issue_certificate NAME ISSUER EXTENSION: $key, $from and $until override the defaults.
issue_certificate() {
    run_quietly openssl req -config config -new -subj "/CN=$1" -addext "$3" -nodes \
        -newkey ${key:-ec -pkeyopt ec_paramgen_curve:P-256} -keyout "$1.key" -out request
    [ "$1" = "$2" ] && signer=-selfsign || signer="-cert $2.crt"
    run_quietly openssl ca -config config -batch -notext -rand_serial $signer -keyfile "$2.key" \
        -startdate "${from:-2020}0101000000Z" -enddate "${until:-2120}0101000000Z" \
        -in request -out "$1.crt"
}

authority=basicConstraints=critical,CA:true
local=subjectAltName=DNS:localhost,IP:127.0.0.1,IP:::1

issue_certificate ca ca $authority
issue_certificate other-ca other-ca $authority
issue_certificate intermediate ca $authority

issue_certificate server ca $local
issue_certificate renewed ca $local
issue_certificate self-signed self-signed $local
issue_certificate chained intermediate $local
cat intermediate.crt >>chained.crt
(until=2021 && issue_certificate expired ca $local)
(from=2110 && issue_certificate not-yet-valid ca $local)
(key=rsa:2048 && issue_certificate rsa ca subjectAltName=DNS:www.example.test)

issue_certificate www ca subjectAltName=DNS:WWW.example.test,DNS:example.test
issue_certificate wildcard ca 'subjectAltName=DNS:*.example.test'
issue_certificate localhost ca extendedKeyUsage=serverAuth # has its name only as the common name
issue_certificate client ca extendedKeyUsage=clientAuth
issue_certificate untrusted-client other-ca extendedKeyUsage=clientAuth

cat server.key server.crt >both.pem
run_quietly openssl pkey -in server.key -aes128 -passout pass:sesame -out locked.key
touch stamp
