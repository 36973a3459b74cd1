"""The client's HTTP connections to the replicas of a server."""
