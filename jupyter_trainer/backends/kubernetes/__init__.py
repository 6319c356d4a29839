"""Jobs in pods, on any Kubernetes cluster."""
