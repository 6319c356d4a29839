"""Jobs in containers, on Docker or Podman."""
