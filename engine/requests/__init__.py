"""What a request is, and how it is checked, arranged and named. No torch."""
