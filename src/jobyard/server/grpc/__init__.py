"""The operations over gRPC."""
