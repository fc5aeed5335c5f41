#!/bin/sh
# Makes secrets/ beside this file, for compose.cluster.yaml: the cluster's secret, and certificates for a year.
# The arguments are further names or IP addresses for the members' certificate, as clients will write them.
# Run again, it renews the certificates, and keeps the secret, the keys and the authorities.
set -eu
hosts=DNS:veildex-1,DNS:veildex-2,DNS:veildex-3,DNS:localhost,IP:127.0.0.1
for host; do
    case $host in
        *:*) hosts=$hosts,IP:$host ;;
        *[!0-9.]*) hosts=$hosts,DNS:$host ;;
        *) hosts=$hosts,IP:$host ;;
    esac
done

# The containers' users must read what is mounted for them, so it is the outer folder that keeps others out.
cd "$(dirname "$0")"
umask 022
mkdir -p secrets
chmod 700 secrets
cd secrets
mkdir -p authorities cluster etcd etcd-client tls
[ -s cluster/secret ] || openssl rand -hex 32 >cluster/secret

key() {
    [ -s "$1" ] || openssl ecparam -name prime256v1 -genkey -noout >"$1"
}

# issue FOLDER AUTHORITY HOSTS
issue() {
    ca=authorities/$2
    key "$ca.key"
    [ -s "$ca.crt" ] || openssl req -x509 -key "$ca.key" -subj "/CN=$2 authority" -days 3650 \
        -addext keyUsage=critical,keyCertSign -out "$ca.crt"
    key "$1/tls.key"
    # Both uses: etcd's gateway and the members show as clients the certificate that they serve with.
    printf '%s\n' "subjectAltName=$3" extendedKeyUsage=serverAuth,clientAuth authorityKeyIdentifier=keyid \
        >extensions
    openssl req -new -key "$1/tls.key" -subj "/CN=$2 $1" |
        openssl x509 -req -CA "$ca.crt" -CAkey "$ca.key" -set_serial "0x$(openssl rand -hex 16)" -days 365 \
            -extfile extensions -out new.crt
    mv new.crt "$1/tls.crt"
    rm extensions
    cp "$ca.crt" "$1/ca.crt"
}

# etcd has an authority of its own, since it admits whoever that has signed for.
issue tls veildex "$hosts"
issue etcd etcd DNS:etcd-1,DNS:etcd-2,DNS:etcd-3,DNS:localhost,IP:127.0.0.1
issue etcd-client etcd DNS:veildex
