"""How an ingress and a replica talk."""
