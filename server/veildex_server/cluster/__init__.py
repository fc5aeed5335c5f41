"""Replication. etcd decides who leads and what is committed, and every member keeps a whole data folder.

`member` keeps this process in the cluster, as a `leader` or a `follower`. `registry` is what etcd holds,
`lease` says when reads may be served, and `links` and `catching_up` are the leader's side of a follower.
"""
