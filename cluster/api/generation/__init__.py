"""What every dialect shares: a conversation becomes requests, and their outputs a reply."""
