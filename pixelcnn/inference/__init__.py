"""Using weights: scoring and sampling, on all local devices."""
