"""Who a request is from: its address behind proxies, and the client that its keys name."""
