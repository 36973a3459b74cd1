"""How a client learns, without sending its token, whether the server takes plain HTTP from it."""

PROBE_PATH = "/healthz"
TLS_REQUIRED_HEADER = "Ctrlplane-Tls"  # The server adds it wherever it would refuse a token.
