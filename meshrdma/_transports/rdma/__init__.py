"""Discovery and set-up for the rdma transport."""
