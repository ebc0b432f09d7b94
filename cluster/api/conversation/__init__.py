"""What every dialect shares: one chat body going in, and one stream of events coming out."""
