"""The durable record of what tenants have declared."""
