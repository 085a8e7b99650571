"""What is done with a request: the phases of proxying, and the gateway's own replies."""
