"""The service: messages in, messages out; and the gRPC server in front of it.

`service` has a method for each RPC, and `policy` a record for each. `handlers` runs a call: `guard` admits
it and accounts for it, `connection` reads and writes its messages, and `lanes` and `searches` give it a
thread when it has work to do.
"""
