"""The HTTP API, the Serve application, settings and the command line."""
