"""What a request passes before its route: keys, permissions and size limits."""
