"""The service: messages in, messages out; and what serves it over gRPC."""
