"""Environments served over gRPC. docs/remote-environments.md gives the protocol."""
