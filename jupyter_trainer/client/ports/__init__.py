"""Leads ports of this machine to a job's, and starts TensorBoard."""
