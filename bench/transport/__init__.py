"""The transport between an ingress and a replica, beside those that could replace it."""
